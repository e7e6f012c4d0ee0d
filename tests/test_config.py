import re
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from distrt import Config, Schedule
from distrt.errors import ConfigError

CONFIGS = Path(__file__).parents[1] / "configs"
CLEAN = "stages: 2\nschedule: zero_bubble\nclip_norm: 0.001\nrecompute: false\nmemory_limit: 1536\n"
MERGES = ", ".join(f"&a{i + 1} {{<<: [*a{i}, *a{i}]}}" for i in range(60))


def parsed(tmp_path, data):
    (tmp_path / "settings.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return Config.from_yaml(tmp_path / "settings.yaml")


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.upper(),
        CLEAN.replace("_", "-"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("false", "no"),
        CLEAN.replace("1536", "1.5 kib"),
        CLEAN.replace("1536", "1.5\N{NO-BREAK SPACE}KiB"),
        re.sub(r": (.*)", r': "\1"', CLEAN),
        CLEAN.replace("0.001", "'1e-3'"),
        f"---\n# a comment\n{CLEAN.strip()}",
    ],
)
def test_a_file_as_people_write_it_equals_the_clean_one(tmp_path, data):
    assert parsed(tmp_path, data) == parsed(tmp_path, CLEAN) != Config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stage: 2", "did you mean 'stages'"),
        ("stages: 0", "whole number from 1"),
        ("stages: true", "whole number"),
        ("stages: 2\nStages: 3", "given twice"),
        ("stages: 2\nstages: 3", "duplicate"),
        ("stages: 2\ncuts: [1, 2]", "stages gives 2, cuts gives 3"),
        ("memory_limit: 2G", "such as '2GiB'"),
        ("checkpoint_every: 5", "checkpoint_dir"),
        ("timeout: .nan", "above 0"),
        ("stages: " + "9" * 400, "whole number"),
        ("schedule: [[1]]", "for each worker"),
        ("timeout: " + "9" * 400, "above 0"),
        ("- stages", "setting: value"),
        ("cuts: " + "[" * 600, "YAML"),
        ("cluster: !!python/object:os.system {}", "YAML"),
        ("#" * (1 << 21), "1 MiB"),
        ("stages: '2.5'", "whole number"),
        ("timeout: 'nan'", "above 0"),
        ("microbatches: 100000", "from 1 to 4096"),
        ("threads: [1, 5000]", "from 1 to 1024"),
        ("resources: {CPU: 1e9}", "at most 1024 CPUs"),
        ("resources: {memory: .inf}", "finite"),
        ("memory_limit: 1e300", "number of bytes"),
        ("stages: 64\nreplicas: 32", "in all replicas and shards together, got 2048"),
        (f"cuts: {list(range(1, 1025))}", "at most 1024 stages"),
        ("cuts: &itself [*itself]", "YAML"),
        (f"schedule: [&w [&a [forward, 0, 0]{', *a' * 400}]{', *w' * 400}]", "aliases written"),
        (f"cuts: [&a {'x' * 4000}{', *a' * 400}]", "aliases written out"),
        (f"resources: [&a0 {{x: 1}}, {MERGES}]", "aliases written out"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"(?s)settings.yaml: .*{message}"):
        parsed(tmp_path, text)


def test_aliases_and_merges_within_the_limit_are_read(tmp_path):
    config = parsed(tmp_path, "resources: [&first {CPU: 2}, *first, {<<: *first, GPU: '0.5'}]")
    assert config.resources == ({"CPU": 2}, {"CPU": 2}, {"CPU": 2, "GPU": 0.5})


def test_a_quoted_number_is_a_number_except_where_it_can_be_a_layers_path(tmp_path):
    assert parsed(tmp_path, "cuts: ['3', 7]").cuts == ("3", 7)
    schedule = parsed(tmp_path, "schedule: [[[forward, '0', '0']]]").schedule
    assert schedule == Schedule([[("forward", 0, 0)]])


@pytest.mark.parametrize(
    "orders", [[[("forward", 0, 0)] * 10**5] * 10**5, [[("forward", 0, m) for m in range(4097)]]]
)
def test_an_absurd_custom_schedule_is_refused(orders):
    with pytest.raises(ConfigError, match="at most 100000 actions, on at most 4096 micro-batches"):
        Config(schedule=orders)


@pytest.mark.parametrize(("name", "stages"), [("laptop", 2), ("four_gpus", 4), ("two_nodes", 2)])
def test_the_shipped_settings_load_and_survive_being_written(tmp_path, name, stages):
    config = Config.from_yaml(CONFIGS / f"{name}.yaml")
    config.to_yaml(tmp_path / "copy.yaml")
    assert (config.stages, Config.from_yaml(tmp_path / "copy.yaml")) == (stages, config)


def test_the_launcher_file_meets_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    prepared = prepare_config(YAML(typ="safe").load(CONFIGS / "ray_cluster.yaml"))
    validate_config(prepared)  # as `ray up` does, before it contacts any machine
    assert prepared["max_workers"] == 1
    for role in ("head", "worker"):  # or a second `ray up` would find the ports in use
        assert prepared[f"{role}_start_ray_commands"][0] == "ray stop"
    needed = tomllib.loads((CONFIGS.parent / "pyproject.toml").read_text())["project"]
    installed = set(re.findall(r"[\w.-]+", " ".join(prepared["head_setup_commands"])))
    assert {re.match(r"[\w.-]+", one)[0] for one in needed["dependencies"]} <= installed


def test_the_rayjob_names_files_that_exist():
    words = YAML(typ="safe").load(CONFIGS / "rayjob.yaml")["spec"]["entrypoint"].split()
    paths = [CONFIGS.parent / word.removeprefix("/app/") for word in words if "/app/" in word]
    assert [path.is_file() for path in paths] == [True, True]


def test_keywords_complete_a_file_before_it_is_checked(tmp_path):
    (tmp_path / "settings.yaml").write_text("checkpoint_every: 5\ntimeout: 1")
    config = Config.from_yaml(tmp_path / "settings.yaml", checkpoint_dir="run", timeout=9)
    assert config == Config(checkpoint_dir="run", checkpoint_every=5, timeout=9)
