"""Migrates real caches, changes their nodes and rolls back, and counts what each costs the origin."""

import signal
import sys

from servers import Etcd, Sandbox, ketama
from tier import Tier, paths

RAMP = [10, 25, 50, 75, 100]
WAYS = [("all at once", [100], False), ("a ramp", RAMP, False), ("a ramp with peer fill", RAMP, True)]


def forecast(tier, before, after):
    files = [tier.file_of(before), tier.file_of(after)]
    plain, eu = (ketama("diff", *files, "--site", "ams", *need)[0]["moved"] for need in ([], ["--need", "eu"]))
    return 0.75 * plain + 0.25 * eu


def migrate(tier, title, steps, fills_from_peers, count):
    urls = paths(title.replace(" ", "-"), count)
    tier.publish(tier.fleet())
    tier.set_peer_fill(fills_from_peers)
    tier.sweep(urls)

    print(f"\n{title.capitalize()}, {count} warm URLs\n    step   go cold   origin fetches")
    versions = [(f"{percent}%", tier.fleet(percent)) for percent in steps] + [("commit", tier.fleet(committed=True))]
    serving, warm = tier.fleet(), tier.fetches()
    counted = warm
    with tier.steady_load(urls):
        for step, document in versions:
            cold = forecast(tier, serving, document)
            tier.publish(document)
            tier.sweep(urls)
            fetched = tier.fetches() - counted
            serving, counted = document, counted + fetched
            print(f"{step:>8}  {cold:8.1%}  {fetched:7} {fetched / count:7.1%}", flush=True)
            assert fills_from_peers or abs(fetched / count - cold) <= 0.01, "the forecast is off by over a point"
    total = tier.fetches() - warm
    print(f"{'total':>8}  {'':8}  {total:7} {total / count:7.1%}")
    assert not fills_from_peers or total <= 0.01 * count, "peer fill let over 1% through"


def change(tier, count):
    """Each step's old nodes have had only what they owned before it, as if they had evicted the rest."""
    print(f"\nOther changes with peer fill, each on {count} warm URLs\n{'':14}   go cold   origin fetches")
    joined, drained = tier.fleet(count=7), tier.fleet(count=7, drained=[0])
    steps = [("add a node", tier.fleet(), joined), ("drain a node", joined, drained), ("end the drain", drained, joined)]
    for number, (step, before, after) in enumerate([*steps, ("roll back late", tier.fleet(100), tier.fleet(0))]):
        urls = paths(f"change-{number}", count)
        tier.publish(before)
        tier.sweep(urls)
        warm = tier.fetches()
        with tier.steady_load(urls):
            tier.publish(after)
            tier.sweep(urls)
        cold, fetched = forecast(tier, before, after), tier.fetches() - warm
        print(f"{step:>14}  {cold:8.1%}  {fetched:7} {fetched / count:7.1%}", flush=True)
        assert cold > 0.05 and fetched <= 0.01 * cold * count, "peer fill let over 1% of the moved keys through"


def run(count):
    with Sandbox() as sandbox:
        tier = Tier(sandbox, Etcd)
        for way in WAYS:
            migrate(tier, *way, count)
        change(tier, count // 4)
        tier.check_eligibility()
    print("\nNo request failed, got a wrong body or reached an ineligible node.")
    print("Both proxies showed the fingerprint of each step.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    run(20_000)
