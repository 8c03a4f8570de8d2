"""Metrics from a user's own file, and an objective's scores, add to the usual ones."""

import numpy as np
import optax
import pytest

import vit_jax
from tests.samples import read_results
from vit_jax.errors import UserError


class Accuracy(vit_jax.Metric):
    def __call__(self, outputs, targets):
        return np.mean(outputs.argmax(-1) == targets)


class Count(vit_jax.Metric):
    def __call__(self, outputs, targets):
        return len(outputs)


class Margin(vit_jax.Objective):
    def losses(self, model, batch, key):
        return {"entropy": optax.softmax_cross_entropy(model(batch.images), batch.targets)}

    def scores(self, model, batch):
        return {"label": batch.labels}


@pytest.mark.parametrize("task", ["", "margin"])
def test_a_metric_sees_each_image_once(train, command, colours, task):
    vit_jax.register("accuracy", Accuracy())
    vit_jax.register("count", Count())
    vit_jax.register("margin", Margin())
    flags = "--config.metrics=accuracy,count", "--config.keep_best=accuracy"
    assert train(*flags, f"--config.task={task}").status == 0
    flags = f"--model={train.workdir}", f"--dataset={colours}", "--metrics=accuracy,count"
    for results in (read_results(train.workdir), command("eval", *flags, "--json").json()):
        assert results["accuracy"] == pytest.approx(results["top1"])
        assert results["count"] == results["examples"] == 21
        assert results.get("label") == (1 if task else None) and "macro_f1" in results


def test_mistakes_are_named(train):
    class Undefined(vit_jax.Metric):
        def __call__(self, outputs, targets):
            return np.nan

    assert "no metric called 'odd'" in train("--config.metrics=odd").refusal()
    vit_jax.register("odd", Undefined())
    assert "odd must return one finite number" in train("--config.metrics=odd").refusal()
    with pytest.raises(UserError, match="one of vit_jax's own names"):
        vit_jax.register("top1", Accuracy())
