"""A CA, and certificates from it for Ray nodes on loopback."""

import datetime
import ipaddress
import uuid

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM
_LOOPBACK = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]


class Authority:
    def __init__(self, folder):
        self._folder, self._key, self._name = folder, _new_key(), _new_name()
        self.path = self._sign(self._name, self._key, x509.BasicConstraints(True, None), days=1)

    def issue(self, days=1, password=None):
        """The variables of a node with a new certificate, which expires after `days`."""
        key, lock = _new_key(), serialization.NoEncryption()
        if password:
            lock = serialization.BestAvailableEncryption(password)
        names = x509.SubjectAlternativeName(_LOOPBACK)
        return {
            "RAY_USE_TLS": "1",
            "RAY_TLS_CA_CERT": self.path,
            "RAY_TLS_SERVER_CERT": self._sign(_new_name(), key, names, days),
            "RAY_TLS_SERVER_KEY": self._write(
                key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, lock)
            ),
        }

    def _sign(self, name, key, extension, days):
        end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days)
        start, serial = end - datetime.timedelta(2), x509.random_serial_number()
        draft = x509.CertificateBuilder(self._name, name, key.public_key(), serial, start, end)
        signed = draft.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return self._write(signed.public_bytes(_PEM))

    def _write(self, data):
        (path := self._folder / f"{uuid.uuid4().hex}.pem").write_bytes(data)
        return str(path)


def _new_key():
    return ec.generate_private_key(ec.SECP256R1())


def _new_name():
    return x509.Name.from_rfc4514_string(f"CN={uuid.uuid4().hex}")
