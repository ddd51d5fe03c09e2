"""Fuzz one back end or several, and save each distinct failure as a finding."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from neuri.api.campaigns import campaign_of, run_campaign
from neuri.cli.hydra_app import BUG, INTERRUPTED, OK, Command, launch
from neuri.cli.output.console import say
from neuri.cli.output.progress import Screen, conclude
from neuri.cli.output.reach import say_blocks
from neuri.config.schema import CAMPAIGN_DEFAULTS, Config


def run(config: Config) -> int:
    campaign = campaign_of(config)
    say_blocks(campaign.settings.targets)
    if (count := len(campaign.settings.targets)) > 1:
        say(f"Checking {count} back ends.")
    with Screen() as screen:
        run_campaign(config, campaign, screen)
    conclude(campaign)
    if campaign.interrupted:
        return INTERRUPTED
    return BUG if config.fuzz.fail_on_finding and campaign.found_new_bug else OK


COMMAND = Command("fuzz", run, CAMPAIGN_DEFAULTS, __doc__, takes_several_backends=True)

if __name__ == "__main__":
    sys.exit(launch(COMMAND))
