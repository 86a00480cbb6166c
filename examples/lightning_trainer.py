"""The demo's GPT under Lightning. Look at it with `tensorboard --logdir lightning_logs`."""

import lightning

from monitor.demo import gpt
from monitor.integrations.lightning import TrainerMonCallback

SHAPE = gpt.SHAPES["tiny"]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.optimizer = gpt.build(SHAPE)

    def training_step(self, batch):
        return gpt.loss_of(self.net, batch)

    def configure_optimizers(self):
        return self.optimizer


trainer = lightning.Trainer(
    devices=1, max_steps=20, accumulate_grad_batches=2, gradient_clip_val=1.0, callbacks=[TrainerMonCallback()]
)
trainer.fit(Module(), gpt.batches(SHAPE))
