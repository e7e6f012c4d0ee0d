"""A Trainer that takes one step at a time, so that it can take turns with another side."""

import contextlib
import queue
import tempfile
import threading

import transformers


class _Pause(transformers.TrainerCallback):
    """Hands over each step's logged loss, and waits to be told whether to go on."""

    def __init__(self):
        self.losses, self.orders = queue.Queue(), queue.Queue()

    def on_log(self, args, state, control, logs, **others):
        if "loss" in logs:
            self.losses.put(logs["loss"])
            control.should_training_stop = not self.orders.get()


@contextlib.contextmanager
def stepped(kind, model, arguments, **keywords):
    """Gives a function that runs `train()` up to its next log, and returns the loss.

    A step thus has all that the Trainer does for it: loading and collating the batch, both
    passes, clipping, the update, the scheduler, the callbacks and the log.
    """
    pause = _Pause()

    def train():
        try:
            if pause.orders.get():
                trainer.train()
        except BaseException as error:
            pause.losses.put(error)

    def step():
        pause.orders.put(True)
        if isinstance(loss := pause.losses.get(), BaseException):
            raise loss
        return loss

    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder, logging_steps=1, train_sampling_strategy="sequential", **quiet, **arguments
        )
        trainer = kind(model, args, callbacks=[pause], **keywords)
        trainer.remove_callback(transformers.PrinterCallback)
        thread = threading.Thread(target=train, daemon=True)
        thread.start()
        try:
            yield step
        finally:
            pause.orders.put(False)
            thread.join()
