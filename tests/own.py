"""A researcher's own file, as `--import` takes it."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import optax

import vit_jax
from vit_jax import models


class GatedViT(models.VisionTransformer):
    gain: float = 1.0

    @nn.compact
    def __call__(self, images, *, train):
        logits = super().__call__(images, train=train)
        return self.gain * logits * self.param("gate", nn.initializers.ones, ())


class Net(nn.Module):
    num_classes: int
    width: int = 8
    penalty: float = 0.0

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(self.width, (4, 4), (4, 4), use_bias=False)(images)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))
        if self.penalty:
            self.sow("losses", "activity", self.penalty * jnp.square(x))
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(self.num_classes)(x)


class Pyramid(nn.Module):
    num_classes: int
    strides: tuple[int, ...] = (8, 16)

    @nn.compact
    def features(self, images, *, train):
        fine = nn.Conv(8, (8, 8), (8, 8))(images)
        return [fine, nn.Conv(8, (2, 2), (2, 2))(nn.relu(fine))]

    @nn.compact
    def __call__(self, images, *, train):
        return nn.Dense(self.num_classes)(self.features(images, train=train)[-1].mean((1, 2)))


class SowingMlp(models.Mlp):
    @nn.compact
    def __call__(self, x, *, train):
        y = super().__call__(x, train=train)
        self.sow("losses", "size", jnp.square(y).mean())
        return y


@dataclasses.dataclass
class Focal(vit_jax.Objective):
    gamma: float = 2.0

    def losses(self, model, batch, key):
        logits = model(batch.images)
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return {"focal": entropy * (1 - jnp.exp(-entropy)) ** self.gamma}


vit_jax.register("gated", GatedViT((8, 8), 16, 1, 24, 2, dropout_rate=0.1, gain=2.0))
vit_jax.register("net", Net(num_classes=10))
vit_jax.register("pyramid", Pyramid(num_classes=10))
vit_jax.register("sowing", models.VisionTransformer((8, 8), 8, 3, 8, 2, mlp_layer=SowingMlp))
vit_jax.register("focal", Focal())
vit_jax.register("lion", optax.lion)
