"""Fuzz one back end or several, and save each distinct failure as a finding."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from neuri.cli.config import settings
from neuri.cli.config.hydra_app import BUG, INTERRUPTED, OK, Command, launch
from neuri.cli.config.schema import REPORT_ROOT, Config, FuzzKeys, GeneratorKeys
from neuri.cli.config.targets import targets
from neuri.cli.config.workers import pool_config
from neuri.cli.output.console import say
from neuri.cli.output.progress import Screen, conclude
from neuri.cli.output.reach import say_blocks
from neuri.fuzzer.campaign import Campaign, CampaignSettings


def _settings(config: Config) -> CampaignSettings:
    keys, (found, skipped) = config.fuzz, targets(config)
    return CampaignSettings(
        targets=tuple(found),
        root=settings.root(config),
        seed=settings.seed("fuzz.seed", config.mgen.seed if keys.seed is None else keys.seed),
        pool=pool_config(
            config, [spec for target in found for spec in target.specs], len(found) > 1
        ),
        seconds=None if keys.time is None else settings.duration("fuzz.time", keys.time),
        max_tests=settings.positive("fuzz.max_tests", keys.max_tests),
        save_test=None if keys.save_test is None else settings.path(keys.save_test),
        picture=settings.picture(config),
        known=settings.known_bugs(config),
        reduce=keys.reduce,
        reduce_seconds=settings.reduce_seconds(config),
        skipped=skipped,
    )


def run(config: Config) -> int:
    campaign = Campaign(_settings(config))
    say_blocks(campaign.settings.targets)
    if (count := len(campaign.settings.targets)) > 1:
        say(f"Checking {count} back ends.")
    with Screen() as screen:
        campaign.run(screen)
    conclude(campaign)
    if campaign.interrupted:
        return INTERRUPTED
    return BUG if config.fuzz.fail_on_finding and campaign.found_new_bug else OK


_DEFAULTS = Config(mgen=GeneratorKeys(max_nodes=None), fuzz=FuzzKeys(root=REPORT_ROOT))
COMMAND = Command("fuzz", run, _DEFAULTS, __doc__, takes_several_backends=True)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
