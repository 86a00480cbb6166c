"""Hugging Face's Trainer, Lightning, Accelerate and PEFT, against each one's own logs."""

import math
import pickle
import runpy
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from monitor import ConfigError, TrainerMon, open_run
from monitor.demo import gpt
from monitor.discovery import Discovery
from monitor.setups import diff, of_run
from tests.harness import REPOSITORY, TINY, assert_same_weights, data, mlp, overview, run_python, sgd, train
from tests.ranks import SAID, on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LINES = torch.cat([next(gpt.batches(TINY, seed=seed)) for seed in range(12)])[:, :32]


def poison(module, at_call):
    calls = iter(range(10**6))
    module.register_forward_hook(lambda _, args, output: output * math.nan if next(calls) == at_call else None)


def assert_placed(run, step, name):
    verdict = run.diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("nonfinite", step, name)


def hugging_face(callbacks=(), prepare=lambda model: model, resume=None, **options):
    import transformers

    transformers.set_seed(0)
    shape = transformers.GPT2Config(
        vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    options = {"max_steps": 6, "save_strategy": "no", "learning_rate": 1e-3, "use_cpu": True} | options
    arguments = transformers.TrainingArguments(
        "out", gradient_accumulation_steps=2, max_grad_norm=0.1, logging_steps=1, disable_tqdm=True, **options
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # with more, it would use DataParallel
    lines = [{"input_ids": line, "labels": line} for line in LINES]
    model = prepare(transformers.GPT2LMHeadModel(shape))
    trainer = transformers.Trainer(
        model, arguments, train_dataset=lines, eval_dataset=lines[:8], callbacks=[*callbacks]
    )
    trainer.train(resume)
    return trainer


def logged(trainer, key):
    return {entry["step"] - 1: entry[key] for entry in trainer.state.log_history if key in entry}


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))


@pytest.mark.parametrize("prepare", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_hugging_face_is_bit_identical_matches_its_logs_and_is_silent(prepare, said):
    from monitor.integrations.transformers import TrainerMonCallback

    evaluation = {"eval_strategy": "steps", "eval_steps": 3, "label_names": ["labels"]}
    plain = hugging_face(prepare=prepare, **evaluation)
    monitored = hugging_face([callback := TrainerMonCallback(strict=True)], prepare, **evaluation)
    assert_same_weights(plain.model, monitored.model)
    assert callback.mon.output_dir == Path("out/runs/trainermon").absolute()
    run = open_run(callback.mon.output_dir)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert overview(run, key) == pytest.approx(logged(plain, key), rel=1e-4) != {}
    applied = {step: min(norm, 0.1) for step, norm in logged(plain, "grad_norm").items()}
    assert overview(run, "grad_norm_applied") == pytest.approx(applied, rel=1e-3)
    assert not said()
    assert not torch.nn.modules.module._global_forward_hooks


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["bf16", "fp16", "gradient_checkpointing", "torch_compile"])
def test_hugging_face_on_cuda_is_bit_identical_and_matches_its_logs(option, said):
    from monitor.integrations.transformers import TrainerMonCallback

    options = {option: True, "use_cpu": False}
    plain, monitored = hugging_face(**options), hugging_face([TrainerMonCallback(strict=True)], **options)
    if option != "torch_compile":  # Inductor adds up an embedding's gradient in no fixed order
        assert_same_weights(plain.model, monitored.model)
        assert not said()
    run = open_run("out/runs/trainermon")
    for key in ("loss", "grad_norm"):
        assert overview(run, key) == pytest.approx(logged(monitored, key), rel=1e-3) != {}
    assert run.alerts() == []


def test_hugging_face_resumes_in_its_folder_at_its_step_and_a_nan_is_placed(said):
    from monitor.integrations.transformers import TrainerMonCallback

    first = hugging_face([TrainerMonCallback(strict=True)], save_strategy="steps", save_steps=4)
    hugging_face([TrainerMonCallback(strict=True)], resume="out/checkpoint-4")
    assert overview(open_run("out/runs/trainermon"), "loss") == pytest.approx(logged(first, "loss"), rel=1e-4)
    assert not said()

    def prepare(model):
        poison(model.transformer.h[1].mlp.c_fc, at_call=3)
        return model

    hugging_face([TrainerMonCallback(output_dir="given")], prepare, resume="out/checkpoint-4")
    assert_placed(open_run("given"), 5, "transformer.h.1.mlp.c_fc")


def test_diff_tells_two_trainings_apart_by_their_arguments_and_no_token_is_stored():
    from monitor.integrations.transformers import TrainerMonCallback

    def setup(folder, **options):
        hugging_face([TrainerMonCallback(output_dir=folder, strict=True)], max_steps=1, run_name=folder, **options)
        return of_run(folder)

    a, b = setup("a", hub_token="a-plain-password"), setup("b", hub_token="another-one", lr_scheduler_type="cosine")
    assert diff(a, b).as_json()["changed"] == {"trainer.lr_scheduler_type": ["LINEAR", "COSINE"]}
    assert a.keys() == b.keys() and "a-plain-password" not in str(a)
    assert not diff({key: value for key, value in a.items() if not key.startswith("trainer.")}, b)


def refusing_large_batches(model, is_due=lambda: True):
    def refuse(_, args):
        if len(args[0]) > 6 and is_due():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    model.lm_head.register_forward_pre_hook(refuse)
    return model


def test_hugging_face_may_search_for_a_batch_size_that_fits(said):
    from monitor.integrations.transformers import TrainerMonCallback

    trainer = hugging_face([TrainerMonCallback(strict=True)], refusing_large_batches, auto_find_batch_size=True)
    run = open_run("out/runs/trainermon")
    assert overview(run, "loss") == pytest.approx(logged(trainer, "loss"), rel=1e-4)
    assert [(each.rule, each.severity) for each in run.alerts()] == [("out_of_memory", "warning")]
    assert len(said()) == 1


def test_hugging_face_may_start_over_when_a_later_batch_does_not_fit(said):
    from monitor.integrations.transformers import TrainerMonCallback

    callback = TrainerMonCallback(strict=True)
    prepare = partial(refusing_large_batches, is_due=lambda: callback.mon.step == 2)
    hugging_face([callback], prepare, auto_find_batch_size=True)
    severities = {each.split(": ")[1] for each in said() if "out_of_memory" in each}
    assert severities == {"warning"}


def hugging_face_rank(rank):
    import os

    from monitor.integrations.transformers import TrainerMonCallback

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    trainer = hugging_face([TrainerMonCallback(strict=True)], ddp_backend="gloo", max_steps=3)
    return logged(trainer, "loss"), logged(trainer, "grad_norm"), SAID


def test_hugging_face_on_two_ranks():
    (loss, norm, said), (*_, other_said) = on_ranks(2, hugging_face_rank)
    run = open_run("out/runs/trainermon")
    assert overview(run, "loss", merged=True) == pytest.approx(loss, rel=1e-4)
    assert overview(run, "grad_norm", merged=True) == pytest.approx(norm, rel=1e-4)
    assert not (said or other_said or run.alerts())


def lightning_fit(callbacks=(), steps=6, resume=None, prepare=lambda net: None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses, self.norms = gpt.build(TINY)[0], {}, {}
            self.save_hyperparameters({"smoothing": 0.1, "shape": "cosine", "source": "UID=sa;PWD=x", "tag": "a/1"})
            prepare(self.net)

        def training_step(self, batch):
            self.log("loss", loss := gpt.loss_of(self.net, batch))
            return loss

        def validation_step(self, batch):
            return gpt.loss_of(self.net, batch)

        def on_after_backward(self):
            step = self.global_step
            self.losses[step] = self.losses.get(step, 0) + self.trainer.callback_metrics["loss"].item() / 2

        def on_before_optimizer_step(self, optimizer):
            self.norms[self.global_step] = lightning.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"].item()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3)

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[*callbacks], **options)
    loaders = (torch.utils.data.DataLoader(LINES[:count], 8) for count in (48, 8))
    trainer.fit(module := Module(), *loaders, ckpt_path=resume)
    return trainer, module


def parts_in_lightning(batches, **options):
    """Its training_step calls a part, and never the module itself."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = mlp(), 1e-3

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(batches, None)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    return lightning.Trainer(accelerator="cpu", enable_progress_bar=False, **options), Module()


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_batch_start"])
def test_lightning_is_followed_to_a_new_optimizer_and_a_nan_may_be_its_batchs(hook):
    import lightning

    from monitor.integrations.lightning import TrainerMonCallback

    def replace_optimizer(trainer, *_):
        if trainer.global_step == 3:
            trainer.strategy.setup_optimizers(trainer)

    batches = [data(step) * (math.nan if step == 5 else 1) for step in range(6)]
    callbacks = [
        TrainerMonCallback(output_dir="run"),
        lightning.pytorch.callbacks.LambdaCallback(**{hook: replace_optimizer}),
    ]
    trainer, module = parts_in_lightning(batches, max_epochs=1, callbacks=callbacks)
    trainer.fit(module)
    [alert] = (run := open_run("run")).alerts()
    assert {0, 1, 2, 4, 5} <= overview(run, "skipped").keys() <= set(range(6))
    assert alert.step == 5 and alert.message.startswith("the batch, or the code before")


def test_run_leaves_out_lightnings_search_for_a_learning_rate():
    from lightning.pytorch.tuner import Tuner

    with ExitStack() as stack:
        Discovery(lambda: stack.enter_context(TrainerMon(output_dir="run"))).install(stack)
        trainer, module = parts_in_lightning([data(step) for step in range(4)], max_epochs=1)
        Tuner(trainer).lr_find(module, num_training=20, update_attr=False)
        trainer.fit(module)
    assert list(overview(open_run("run"), "lr").values()) == [1e-3] * 4


def test_fabrics_wrapper_is_in_no_name(record):
    import lightning

    model, optimizer = lightning.Fabric(accelerator="cpu").setup(inner := mlp(), sgd(inner))
    recording = record(model, optimizer)
    train(model, optimizer, 1)
    assert set(recording.names("grad")) == dict(inner.named_parameters()).keys()


def test_each_trial_of_a_search_gets_a_folder():
    from monitor.integrations.transformers import TrainerMonCallback

    trainer = hugging_face([callback := TrainerMonCallback()], max_steps=1)
    trainer.state.is_hyper_param_search, folders = True, []
    for _ in range(2):
        callback.on_train_begin(trainer.args, trainer.state, None, model=trainer.model, optimizer=trainer.optimizer)
        callback.on_train_end(trainer.args, trainer.state, None)
        folders.append(callback.mon.output_dir.parent.name)
    assert folders == ["trial0", "trial1"]


def test_lightning_is_bit_identical_matches_its_logs_resumes_and_places_a_nan(said):
    from monitor.integrations.lightning import TrainerMonCallback

    (_, plain), (trainer, monitored) = lightning_fit(), lightning_fit([TrainerMonCallback(strict=True)])
    assert_same_weights(plain, monitored)
    run = open_run(Path(trainer.log_dir, "trainermon"))
    assert overview(run, "loss") == pytest.approx(plain.losses, rel=1e-5)
    assert overview(run, "grad_norm") == pytest.approx(plain.norms, rel=1e-5)
    assert not said()
    setup = of_run(Path(trainer.log_dir, "trainermon"))
    assert (setup["trainer.max_steps"], setup["trainer.precision"]) == (6, "32-true")
    assert [value for key, value in setup.items() if "hparams" in key] == [0.1, "cosine"]

    callback, checkpoint = TrainerMonCallback(output_dir="given"), trainer.checkpoint_callback.best_model_path
    lightning_fit([pickle.loads(pickle.dumps(callback))], 9, checkpoint, lambda net: poison(net.blocks[1].up, 2))
    assert list(overview(open_run("given"), "loss")) == [6, 7, 8]
    assert_placed(open_run("given"), 7, "net.blocks.1.up")


@pytest.mark.slow
@pytest.mark.parametrize("batches", [5, 7])
def test_lightning_resumes_optimizers_that_step_at_different_rates_and_records_validation(batches):
    import lightning

    from monitor.integrations.lightning import TrainerMonCallback

    class Pair(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.often, self.seldom, self.automatic_optimization = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1), False

        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), 1e-3) for each in (self.often, self.seldom)]

        def training_step(self, batch, index):
            for net, optimizer in list(zip((self.often, self.seldom), self.optimizers(), strict=True))[
                : 1 + (index == 4)
            ]:
                optimizer.zero_grad()
                self.manual_backward(net(batch).mean())
                optimizer.step()

        def validation_step(self, batch, index):
            self.log("val_loss", 0.25)

    loader, checkpoint = torch.utils.data.DataLoader(torch.randn(batches, 2)), None
    for epochs in (1, 2):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[TrainerMonCallback(output_dir="run")], **quiet)
        trainer.fit(Pair(), loader, loader, ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
    assert list(overview(open_run("run"), "loss")) == list(range(2 * batches))
    assert overview(open_run("run"), "val_loss") == {batches - 1: 0.25, 2 * batches - 1: 0.25}


def test_a_callback_refuses_a_bad_config_at_once():
    from monitor.integrations.lightning import TrainerMonCallback

    with pytest.raises(ConfigError, match='Did you mean "every"'):
        TrainerMonCallback({"evry": 2})


def accelerate_with_lora(attach, prepare=lambda net: None):
    from accelerate import Accelerator
    from peft import LoraConfig, get_peft_model

    accelerator, (net, _), losses, norms = Accelerator(cpu=True, gradient_accumulation_steps=2), gpt.build(TINY), [], []
    model = get_peft_model(net, LoraConfig(r=4, target_modules=["qkv", "up"]))
    prepare(net)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
    recording = attach(model, optimizer)
    for batch in LINES.split(2):
        with accelerator.accumulate(model):
            accelerator.backward(loss := gpt.loss_of(model, batch))
            losses.append(loss.item())
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
            optimizer.zero_grad()
    return model, recording, torch.tensor(losses).view(-1, 2).mean(1).tolist(), norms


def test_accelerate_and_peft_through_the_one_line(record, said):
    (plain, _, losses, norms), (model, recording, *_) = map(accelerate_with_lora, (lambda *_: None, record))
    assert_same_weights(plain, model)
    assert recording.scalar("overview/loss") == pytest.approx(dict(enumerate(losses)), rel=1e-5)
    assert recording.scalar("overview/grad_norm") == pytest.approx(dict(enumerate(norms)), rel=1e-5)
    assert recording.names("grad") == [name for name, each in model.named_parameters() if each.requires_grad]
    assert not said()
    _, recording, *_ = accelerate_with_lora(record, lambda net: poison(net.blocks[2].up.lora_A["default"], 5))
    assert_placed(recording.run, 2, "base_model.model.blocks.2.up.lora_A.default")


@pytest.mark.parametrize(
    ("example", "folder"),
    [
        ("hugging_face_trainer", "out/runs/trainermon"),
        ("lightning_trainer", "lightning_logs/version_0/trainermon"),
        ("accelerate_peft", "runs/lora"),
    ],
)
def test_the_examples(example, folder, said):
    runpy.run_path(str(REPOSITORY / "examples" / f"{example}.py"), run_name="__main__")
    assert list(overview(open_run(folder), "grad_norm")) == list(range(20))
    assert not said()


def test_only_the_trainers_own_default_folder_gives_way_to_one_that_all_ranks_share(monkeypatch):
    from transformers.integrations.integration_utils import default_logdir

    from monitor.integrations.transformers import _log_folder

    def folder_for(given):
        monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", f"out/{given}")
        return _log_folder(SimpleNamespace(output_dir="out"), "")

    assert (folder_for(default_logdir()), folder_for("runs/exp1")) == (Path("out/runs"), Path("out/runs/exp1"))
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "s3://bucket/logs")
    assert "://" in str(_log_folder(SimpleNamespace(output_dir="out"), "trial0"))


def test_the_callback_needs_only_the_package_pytorch_lightning():
    run_python("""
        import sys
        sys.modules["lightning"] = None
        import pytorch_lightning, torch
        from monitor.integrations.lightning import TrainerMonCallback

        class Module(pytorch_lightning.LightningModule):
            training_step = lambda self, batch: self.net(batch).square().mean()
            configure_optimizers = lambda self: torch.optim.Adam(self.parameters())

        (module := Module()).net = torch.nn.Linear(4, 1)
        callbacks = [TrainerMonCallback(output_dir="run")]
        trainer = pytorch_lightning.Trainer(max_steps=3, accelerator="cpu", callbacks=callbacks)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(32, 4), 4))
    """)
    assert list(overview(open_run("run"), "loss")) == [0, 1, 2]


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_search_for_the_rate_between_epochs_is_no_part_of_the_run(said, epoch):
    import lightning

    from monitor.integrations.lightning import TrainerMonCallback

    class Finder(lightning.pytorch.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == epoch:
                assert "lr_find" not in vars(self), "it could not be pickled"
                self.lr_find(trainer, module)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return (self.net(batch) - batch[:, :3]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    (module := Module()).net = mlp()
    callbacks = [Finder(max_lr=100, num_training_steps=20, update_attr=False), TrainerMonCallback(output_dir="run")]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader(data(0, 80, 6), 8))
    run = open_run("run")
    assert overview(run, "lr") == dict.fromkeys(range(trainer.global_step), 0.01)
    assert run.alerts() == [] and said() == []
    # The rules start over with each attempt, so only the search may begin one.
    assert len(list(Path("run/rank0").glob("attempt*"))) <= 1 + epoch and not hasattr(Finder.lr_find, "__wrapped__")


def test_lora_on_a_small_classifier_has_no_vanishing_gradient(record):
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=256, **sizes))
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS")).train()
    recording, lines = record(model, optimizer := torch.optim.AdamW(model.parameters())), LINES.split(4)
    train(model, optimizer, 12, lambda model, step: model(input_ids=lines[step], labels=lines[step][:, 0] % 2).loss)
    assert recording.run.alerts() == []
