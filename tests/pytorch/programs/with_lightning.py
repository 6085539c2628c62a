import lightning
import torch
from common import Watched, example, numbered, own_share, unbroken
from lightning.pytorch.callbacks import ModelCheckpoint
from views_support import numbers

from guideloom import StatefulDataLoader


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.seen += numbers([batch])
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated += numbers([batch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(checkpoint=None, save=None, validate=False, epochs=2, **options):
    model, backend = Recorder(), Watched()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=epochs,
        callbacks=save,
        enable_checkpointing=bool(save),
        **quiet,
        **options,
    )
    loader = StatefulDataLoader(numbered(backend), local_batch_size=3, shuffle=True, drop_last=False, prefetch=4)
    validation = StatefulDataLoader(numbered(), local_batch_size=3, drop_last=False) if validate else None
    trainer.fit(model, loader, validation, ckpt_path=checkpoint)
    return model, backend.samples


expected = own_share(unbroken(2, 6))
for validate in False, True:
    saving = [
        ModelCheckpoint(f"steps-{validate}", "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(f"epochs-{validate}", "{epoch}", save_top_k=-1),
    ]
    model, _ = fit(save=saving, validate=validate)
    assert model.seen == expected
    if validate:
        once = own_share(unbroken(1, 6, shuffle=False))
        assert model.validated == once[:2] + once + once  # Lightning first tries two batches.
    for step in range(1, len(expected)):
        model, read = fit(f"steps-{validate}/step={step}.ckpt", validate=validate)
        assert model.seen == expected[step:], (validate, step, model.seen, expected)
        assert read == [sample for batch in expected[step:] for sample in batch]
    assert fit(f"epochs-{validate}/epoch=0.ckpt", validate=validate)[0].seen == expected[4:]

saving = [ModelCheckpoint("validated", "{step}", save_top_k=-1, save_on_train_epoch_end=False)]
assert fit(save=saving, validate=True, val_check_interval=2)[0].seen == expected
for step in 2, 4, 6:
    assert fit(f"validated/step={step}.ckpt", validate=True, val_check_interval=2)[0].seen == expected[step:], step

assert fit(limit_train_batches=2)[0].seen == expected[:2] + expected[4:6]

fabric = lightning.Fabric(accelerator="cpu", devices=2)
fabric.launch()
saved, restored = (StatefulDataLoader(numbered(), local_batch_size=3, shuffle=True, drop_last=False) for _ in range(2))
next(iter(saved))
fabric.save("fabric.ckpt", {"loader": saved})
fabric.load("fabric.ckpt", {"loader": restored})
assert numbers(restored) == expected[1:4]

first, second = example("lit.py"), example("lit.py")
steps = 2 * len(first["loader"])
assert (first["loader"].stats()["batches"], second["loader"].stats()["batches"]) == (steps, steps % 5)
