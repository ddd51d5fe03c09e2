"""Running a campaign from its settings, with its baseline and its JUnit file."""

import logging
from collections.abc import Callable

from msgspec import UNSET

from neuri.api.builds import Baseline
from neuri.api.sandboxes import Sandboxes
from neuri.config import settings
from neuri.config.schema import Config
from neuri.config.targets import targets
from neuri.config.workers import pool_config
from neuri.errors import UsageError
from neuri.fuzzer.campaign import Campaign, CampaignSettings
from neuri.report.finding import Finding, ranked
from neuri.report.junit import Tag, TestCase, write_junit
from neuri.triage.grade import Grade


def campaign_of(config: Config) -> Campaign:
    keys, (found, skipped) = config.fuzz, targets(config)
    specs = [spec for target in found for spec in target.specs]
    chosen = CampaignSettings(
        targets=tuple(found),
        root=settings.root(config),
        seed=settings.seed(config.mgen.seed if keys.seed is None else keys.seed),
        pool=pool_config(config, specs, len(found) > 1),
        seconds=None if keys.time is None else settings.duration("`time=`", keys.time),
        max_tests=settings.positive("`max_tests=`", keys.max_tests),
        save_test=None if keys.save_test is None else settings.path(keys.save_test),
        picture=settings.picture(config),
        known=settings.known_bugs(config),
        reduce=keys.reduce,
        reduce_seconds=settings.reduce_seconds(config),
        skipped=skipped,
        has_baseline=keys.baseline is not None,
    )
    return Campaign(chosen)


def _test_case(campaign: Campaign, name: str, finding: Finding) -> TestCase:
    if campaign.fails_a_job(finding):
        heading = "regression" if finding.regression else finding.symptom
        return TestCase(finding.backend, name, Tag.FAILURE, f"{heading}: {finding.title}")
    reason = "not a regression" if campaign.settings.has_baseline else "unfinished"
    reason = "known" if finding.known else reason if finding.graded is Grade.BUG else finding.graded
    return TestCase(finding.backend, name, Tag.SKIPPED, f"{reason}: {finding.title}")


def _write_junit(config: Config, campaign: Campaign) -> None:
    """Write a test for each back end, which has passed, and one for each finding that was hit."""
    cases = [TestCase(target.name, "campaign") for target in campaign.targets]
    cases += [_test_case(campaign, *item) for item in ranked(campaign.hit)]
    write_junit(settings.path(config.out.junit), "neuri fuzz", cases)


def run_campaign(
    config: Config, campaign: Campaign, watch: Callable[[Campaign], None] = lambda campaign: None
) -> None:
    with Sandboxes(config, timeout_factor=1) as sandboxes:
        baseline, problems = None, list[UsageError]()
        if campaign.settings.has_baseline:
            specs = [target.specs[0] for target in campaign.settings.targets]
            baseline = Baseline(config, specs, sandboxes)

        def compare() -> None:
            for name, finding in campaign.hit.items():
                finding.regression = finding.baseline = UNSET
                try:
                    if baseline:
                        baseline.compare(campaign.findings.folder / name, finding)
                except UsageError as error:
                    logging.getLogger("neuri").warning("%s was not replayed: %s", name, error)
                    problems.append(error)

        campaign.run(watch, compare)
    if config.out.junit is not None:
        _write_junit(config, campaign)
    if problems and not campaign.found_new_bug:
        raise UsageError(f"not every finding could be tried on the baseline: {problems[0]}")
