from pathlib import Path

from neuri.abstract.dtypes import F32
from neuri.backends.base import BackendSpec
from neuri.fuzzer.campaign import Campaign, CampaignSettings
from neuri.fuzzer.target import TargetSettings
from neuri.fuzzer.workers.pool import PoolConfig
from neuri.generators.settings import Settings
from tests.helpers import PLANTED, findings


def test_each_target_has_its_own_generator_gaps_and_counts():
    def target(spec, *operators):
        return TargetSettings((spec,), 20, Settings(3, include=operators, dtype_choices=(F32,)))

    lacking = BackendSpec(str(PLANTED), options={"fault": "unsupported"})
    targets = target(BackendSpec("onnxruntime"), "Abs", "Tanh"), target(lacking, "Neg", "Tanh")
    settings = CampaignSettings(targets, Path("report"), 0, PoolConfig(1), max_tests=3000)
    (campaign := Campaign(settings)).run()
    first, second = campaign.targets
    assert (set(first.summary.ops), first.support.gaps) == ({"Abs", "Tanh"}, [])
    assert "Abs" not in second.summary.ops
    assert {gap.op for gap in second.support.gaps} == {"core.Tanh"}
    assert first.summary.tests + second.summary.tests == campaign.summary.tests == 3000
    assert findings("report") == []
