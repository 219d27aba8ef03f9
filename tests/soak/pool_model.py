"""Models what a pool has promised, and has the publishers and readers that check it."""

import collections
import contextlib
import dataclasses
import random
import threading
import time

import torch

import towline

KEEP = 3
# The versions of the first name are removed one by one, and those of the others by `keep`.
NAMES = "removed", "kept", "policy"
# The versions of this name are deltas.
TRAINED = "trained"
KINDS = [{}, {"replicas": 1}, {"replicas": 2}, {"durable": True}, {"replicas": 2, "durable": True}]


def contents(seed):
    size = random.Random(seed).choice([1, 1000, 100_000, 400_000])
    return {"w": torch.arange(size, dtype=torch.int32) * 31 + seed}


def trained(step):
    """Each step changes a hundredth of `w`, and every seventh changes all of `head`."""
    places = torch.arange(250_000)
    return {
        "w": (places + (step + places * 37 % 100) // 100).float().view(500, 500),
        "head": torch.full((20_000,), float(step // 7)),
        "step": torch.tensor(step),
    }


def seed_of(weights):
    """Reads a version, which must be the whole of what one publish wrote."""
    into = dict(weights.items())
    seed = int(into["step"] if weights.name == TRAINED else into["w"][0])
    expected = trained(seed) if weights.name == TRAINED else contents(seed)
    assert is_same(into, expected), f"{weights} has wrong bytes"
    return seed


def is_same(tensors, expected):
    return set(tensors) == set(expected) and all(
        torch.equal(tensor, expected[name]) for name, tensor in tensors.items()
    )


@dataclasses.dataclass
class Version:
    seed: int
    options: dict
    # True after a fault that the version was not promised to survive.
    may_be_lost: bool = False
    removal_begun: bool = False


class Model:
    """Tracks the versions that the pool must have. Its methods are called with `lock` held."""

    def __init__(self):
        self.lock = threading.Lock()
        self.acknowledged = {name: {} for name in (*NAMES, TRAINED)}
        self.removed = set()
        self.seeds = {}
        self.counts = collections.Counter()
        # While a node is being killed, what has no second copy yet may go with it.
        self.in_crash = False

    def saw(self, name, number, seed):
        assert self.seeds.setdefault((name, number), seed) == seed, (
            f"{name} {number} was used twice"
        )

    def check(self, pool):
        """Checks the pool. A towline.Error or a LookupError means that it may yet recover."""
        infos = pool.list()
        for name, versions in self.acknowledged.items():
            listed = {info.version: info for info in infos if info.name == name}
            assert not {(name, number) for number in listed} & self.removed, (
                f"one of {name} came back"
            )
            # A publish that failed may have counted for `keep`.
            first_kept = sorted(listed)[-KEEP] if name != "removed" and len(listed) >= KEEP else 0
            for number, version in list(versions.items()):
                if number < first_kept:
                    assert number not in listed, f"`keep` left {name} {number}"
                    self.removed.add((name, number))
                    del versions[number]
                elif version.removal_begun or (
                    version.may_be_lost and not self.has_copy(listed, number)
                ):
                    continue
                elif not self.has_copy(listed, number):
                    raise LookupError(f"{name} {number} is lost: {version}, {listed.get(number)}")
                else:
                    self.read_back(pool, name, number, version)

    @staticmethod
    def has_copy(listed, number):
        return number in listed and listed[number].live_replicas > 0

    def read_back(self, pool, name, number, version):
        with contextlib.suppress(*[towline.Error] * version.may_be_lost):
            self.saw(name, number, seed_of(pool.open(name, number)))
            self.counts["versions checked"] += 1

    def expect(self, fault, two_copies):
        """Notes what a crash, or damage to a file, is allowed to take."""
        for name, versions in self.acknowledged.items():
            for number, version in versions.items():
                on_disk = fault == "crash" and version.options.get("durable")
                version.may_be_lost |= not (on_disk or (name, number) in two_copies)


class Client(threading.Thread):
    """Repeats its `work`. Towline's errors are counted, and any other error ends the soak."""

    def __init__(self, model, connect, seed):
        super().__init__(daemon=True)
        self.model, self.pool, self.dice = model, connect(), random.Random(seed)
        self.failure = None
        self.ending = threading.Event()

    def run(self):
        try:
            while not self.ending.is_set():
                try:
                    self.work()
                except towline.Error:
                    self.model.counts[f"{type(self).__name__} errors"] += 1
                time.sleep(0.1)
        except Exception as error:
            self.failure = error


class Publisher(Client):
    seed = 0

    def work(self):
        with self.model.lock:
            name = self.dice.choice(NAMES)
            listed = [info.version for info in self.pool.list() if info.name == name]
            if name == "removed" and len(listed) > KEEP:
                self.remove(name, self.dice.choice(listed))
            else:
                self.seed += 1
                self.publish(name, self.seed, contents(self.seed), self.dice.choice(KINDS))

    def publish(self, name, seed, tensors, options):
        keep = None if name == "removed" else KEEP
        number = self.pool.publish(name, tensors, keep=keep, **options)
        self.model.saw(name, number, seed)
        versions = self.model.acknowledged[name]
        assert number > max(versions, default=0), f"{name} {number} is not the highest"
        promised = options.get("durable") or options.get("replicas") == 2
        versions[number] = Version(seed, options, self.model.in_crash and not promised)
        self.model.counts["publishes"] += 1

    def remove(self, name, number):
        versions = self.model.acknowledged[name]
        if number in versions:
            versions[number].removal_begun = True
        self.pool.remove(name, number)
        versions.pop(number, None)
        self.model.removed.add((name, number))
        self.model.counts["removals"] += 1


class Trainer(Publisher):
    """Publishes deltas. Now and then it rolls back, or has the nodes put a version together."""

    kind = KINDS[0]

    def work(self):
        if self.dice.random() < 0.1:
            self.kind = self.dice.choice(KINDS)
        self.seed += 1
        step, tensors = self.seed, trained(self.seed)
        options = self.kind | {"delta": True, "tags": {"step": str(step)}}
        how = self.dice.choices(["mapping", "iterator", "rollback", "dense"], [25, 10, 2, 1])[0]
        with self.model.lock:
            versions = self.model.acknowledged[TRAINED]
            if how == "rollback" and versions:
                base = self.dice.choice(list(versions))
                step = versions[base].seed
                tensors, options = (), options | {"base": base, "tags": {"step": str(step)}}
            elif how != "mapping":
                tensors, options = iter(tensors.items()), options | {"delta": how != "dense"}
            written = self.pool.agent.stats()["bytes_written"]
            self.publish(TRAINED, step, tensors, options)
            written = self.pool.agent.stats()["bytes_written"] - written
            is_sparse = written < 500_000
            kind = "rollbacks" if "base" in options else "sparse publishes" if is_sparse else None
            self.model.counts[kind or "dense publishes of deltas"] += 1


class Follower(Client):
    """Keeps one reloader for the whole soak, skips some versions, and checks every result."""

    def __init__(self, model, connect, seed, ranks, dtype):
        super().__init__(model, connect, seed)
        self.ranks, self.dtype, self.newest = ranks, dtype, 0
        self.tensors = {name: torch.zeros_like(each) for name, each in self.cut(0).items()}
        slices = {"w": towline.Slice().split(1, ranks - 1, ranks)}
        self.reloader = towline.Reloader(self.tensors, slices=slices, cast=True)

    def cut(self, step):
        whole = trained(step)
        return whole | {"w": whole["w"].chunk(self.ranks, 1)[-1].to(self.dtype).contiguous()}

    def work(self):
        time.sleep(self.dice.choice([0, 0, 0, 0.5]))
        with contextlib.suppress(towline.TimeoutError):
            weights = self.pool.wait(TRAINED, after=self.newest, timeout=0.2)
            if self.dice.random() < 0.05:
                self.tensors["w"][3, 3] += 1
            self.newest = self.reloader.reload(weights)
            step = int(weights.tags["step"])
            assert is_same(self.tensors, self.cut(step)), f"{weights} was reloaded wrongly"
            self.model.saw(TRAINED, weights.version, step)
            is_sparse = self.reloader.progress()["bytes_loaded"] < self.tensors["w"].numel() * 4
            self.model.counts["sparse reloads" if is_sparse else "dense reloads"] += 1


class Worker(Client):
    """Follows a name as a worker does, and reads an old version again from time to time."""

    newest, pinned = 0, None

    def work(self):
        with contextlib.suppress(towline.TimeoutError):
            weights = self.pool.wait("policy", after=self.newest, timeout=0.2)
            assert weights.version > self.newest
            self.read(weights)
            self.newest = weights.version
            if self.pinned is None or self.dice.random() < 0.1:
                self.pinned = weights
        if pinned := self.pinned:
            self.pinned = None  # This stays None if the version is lost.
            self.read(pinned)
            self.pinned = pinned

    def read(self, weights):
        self.model.saw("policy", weights.version, seed_of(weights))
        self.model.counts["reads"] += 1
