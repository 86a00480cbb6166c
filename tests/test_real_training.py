"""The example's pretrained model, and the frameworks whose wrappers trip optimizer hooks."""

import re
import sys

import pytest
import torch

from monitor import open_run
from tests.harness import REPOSITORY, assert_same_weights, background, data, get_json, mlp, sgd, wait_for

pytestmark = pytest.mark.slow


def test_the_distilgpt2_example_is_recorded_on_the_c_kernel_while_tensorboard_shows_it(tmp_path, free_port):
    (tmp_path / "run").mkdir()
    url = f"http://127.0.0.1:{free_port}"
    example = [sys.executable, REPOSITORY / "examples/finetune_distilgpt2.py", "--steps=4", "--output-dir=run"]
    with (
        background([sys.executable, "-m", "monitor", "serve", "run", f"--port={free_port}"]),
        background(example) as job,
    ):
        output = job.stdout.read()
        assert job.wait() == 0
        tag = "grad.norm/transformer.h.5.mlp.c_proj.weight"
        wait_for(lambda: len(get_json(url, "data/plugin/scalars/scalars", run="rank0", tag=tag)) == 4)
    run = open_run("run")
    printed = [float(number) for number in re.findall(r"step \d+: loss ([\d.]+)", output)]
    assert run.scalars("overview/loss", steps=[0, 3])["value"].to_pylist() == pytest.approx(printed, abs=1e-3)
    first, last = run.scalars("overview/val_loss")["value"].to_pylist()
    assert last < first < 6, "an untrained model starts near 10.8"
    assert sum(run.stats("weight", steps=3)["count"].to_pylist()) == 81_912_576
    assert "kernel: c-" in output
    assert len(run.notes()) == 0


@pytest.mark.filterwarnings("ignore")
def test_lightning_closures_with_accumulation_and_clipping(record):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, is_monitored):
            super().__init__()
            self.net, self.is_monitored, self.losses, self.norms = mlp(), is_monitored, [], []

        def on_train_start(self):
            if self.is_monitored:
                self.recording = record(self, self.optimizers())

        def training_step(self, batch):
            self.losses.append(self.net(batch).square().mean())
            return self.losses[-1]

        def on_before_optimizer_step(self, optimizer):
            self.norms.append(torch.nn.utils.get_total_norm([each.grad for each in self.parameters()]).item())

        def configure_optimizers(self):
            return sgd(self)

    plain, monitored = Module(False), Module(True)
    for module in (plain, monitored):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=0.01, barebones=True
        )
        trainer.fit(module, torch.utils.data.DataLoader(data(0, 25, 6), 5))
    recording, halves = monitored.recording, [loss.item() / 2 for loss in plain.losses]
    assert_same_weights(plain, monitored)
    assert list(recording.scalar("overview/loss").values()) == pytest.approx(
        [sum(halves[i : i + 2]) for i in (0, 2, 4)]
    )
    assert list(recording.scalar("overview/grad_norm").values()) == pytest.approx(plain.norms)
    assert list(recording.scalar("overview/grad_norm_applied").values()) == pytest.approx([0.01] * 3, rel=1e-4)
    assert [row["count"] for row in recording.rows("activation", name="net.0").values()] == [160, 160, 80]


def test_accelerates_optimizer_wrapper_counts_real_steps_only(record):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(net := mlp(), sgd(net))
    recording, norms = record(model, optimizer), []
    for index in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(model(data(index)).square().mean())
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
            optimizer.zero_grad()
    assert recording.scalar("overview/grad_norm") == pytest.approx(dict(enumerate(norms)))
