"""A module gets what `load_state_dict` would give it, on every path, or an error."""

import copy
import threading

import peft
import pytest
import torch
import torch.distributed as dist
from launching import logged
from loads import OFF_META, on_every_path
from models import build
from tensors import assert_same
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import return_and_correct_aliasing

import towline
from towline import Fused, Slice, Stacked

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def stack(seed, kind=None, blocks=3):
    torch.manual_seed(seed)
    return nn.Sequential(*((kind or Plain)() for _ in range(blocks)))


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)


class Scaled(Plain):
    def __init__(self):
        super().__init__()
        self.recipe = {"scale": torch.rand(1) + 1}

    def get_extra_state(self):
        return self.recipe["scale"]

    def set_extra_state(self, state):
        assert type(state) is torch.Tensor
        self.recipe["scale"] = state.clone()

    def forward(self, x):
        return super().forward(x) * self.recipe["scale"]


class Legacy(Plain):
    """A module whose old checkpoints have the weight transposed, renamed and in two halves."""

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}top" in state:
            halves = [state.pop(f"{prefix}{half}").t() for half in ("top", "bottom")]
            state[f"{prefix}weight"] = torch.cat(halves)
            state[f"{prefix}bias"] = state[f"{prefix}bias"] * state.pop(f"{prefix}gain").item()
        super()._load_from_state_dict(state, prefix, *rest)


def legacy_state(seed):
    torch.manual_seed(seed)
    shapes = {"top": (8, 4), "bottom": (8, 4), "bias": (8,), "gain": ()}
    return {f"{i}.{name}": torch.randn(shape) for i in range(3) for name, shape in shapes.items()}


class Derived(Plain):
    """A module whose hook rescales its weight, and keeps values that it derives from it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("sums", torch.zeros(8), persistent=False)
        self.register_load_state_dict_post_hook(self.derive)
        self.loads, self.norm, self.row, self.memo = 0, torch.ones(()), torch.ones(8), {"old": 1}

    @staticmethod
    def derive(module, _keys):
        module.weight.data.mul_(0.5)
        module.bias = nn.Parameter(module.bias + 1)
        module.sums.copy_(module.weight.sum(0))
        module.norm, module.row = module.weight.norm(), module.weight[2]
        module.loads += 1
        module.memo.clear()

    def forward(self, x):
        return (super().forward(x) + self.sums + self.row) / self.norm


@on_every_path
@pytest.mark.parametrize("kind", [Scaled, Legacy, Derived])
def test_hooks_and_extra_state(pool, load, kind):
    state = legacy_state(2) if kind is Legacy else stack(2, kind).state_dict()
    pool.publish("m", state)
    model, reference = stack(1, kind), stack(1, kind)
    parameters = list(model.parameters())
    reference.load_state_dict(state)
    load(pool, "m", model)
    assert torch.equal(model(X), reference(X))
    assert_same(model.state_dict(), reference.state_dict())
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    if kind is Derived:
        assert [(block.loads, block.memo) for block in model] == [(1, {})] * 3


@on_every_path
def test_a_mismatch_leaves_what_hooks_would_change(pool, load):
    pool.publish("m", stack(2, Derived).state_dict() | {"2.bias": torch.ones(9)})
    model = stack(1, Derived)
    with pytest.raises(towline.MismatchError, match=r"version 1 of 'm'(.|\n)*2\.bias"):
        load(pool, "m", model)
    assert torch.equal(model(X), stack(1, Derived)(X))
    assert [(block.loads, block.memo) for block in model] == [(0, {"old": 1})] * 3


def test_a_question_about_values_is_asked_of_each_version(pool):
    model, reference = stack(1, Legacy), stack(1, Legacy)
    reloader = towline.Reloader(model)
    for seed in (2, 3):
        reloader.reload(pool.open("m", pool.publish("m", legacy_state(seed))))
        reference.load_state_dict(legacy_state(seed))
        assert torch.equal(model(X), reference(X))


@on_every_path
def test_extra_state_is_needed_and_a_hook_may_excuse_a_missing_key(pool, load):
    pool.publish("m", stack(2).state_dict())
    with pytest.raises(towline.NotFoundError, match=r"no tensor '0\._extra_state'"):
        load(pool, "m", stack(1, Scaled))

    model, reference = stack(1), stack(1)
    for each in (model, reference):
        each[1].register_buffer("table", torch.arange(4.0))
        each.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.remove("1.table"))
    reference.load_state_dict(stack(2).state_dict())
    load(pool, "m", model)
    assert_same(model.state_dict(), reference.state_dict())


@on_every_path
def test_a_model_that_is_trained_for_quantisation(pool, load):
    def observed(seed):
        model = stack(seed, lambda: nn.Sequential(Plain(), torch.ao.quantization.FakeQuantize()))
        model(X)
        return model.apply(torch.ao.quantization.disable_observer)

    pool.publish("m", observed(2).state_dict())
    load(pool, "m", model := observed(1))
    assert torch.equal(model(X), observed(2)(X))


def test_a_published_model_has_its_extra_state(pool):
    towline.offload(stack(2, Scaled), publish=(pool, "m"))
    assert torch.equal(pool.pull("m", into=stack(1, Scaled))(X), stack(2, Scaled)(X))


def test_no_pass_sees_a_hook_at_work(pool):
    model, ended, seen = stack(1, Derived), threading.Event(), set()
    versions = [pool.open("m", pool.publish("m", stack(n, Derived).state_dict())) for n in (2, 3)]
    reloader, expected = towline.Reloader(model, staged=True), set()
    for weights in versions:
        reloader.reload(weights)
        expected.add(model(X).sum().item())

    def serve():
        while not ended.is_set():
            output = model(X)
            seen.add(output.sum().item() if type(output) is torch.Tensor else None)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        for count in range(30):
            reloader.reload(versions[count % 2])
    finally:
        ended.set()
        thread.join()
    assert seen <= expected
    assert seen


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "plain": lambda model: model,
    "checkpointed blocks": lambda model: nn.Sequential(*map(checkpoint_wrapper, model)),
    "compiled": compiled,
    "compiled blocks": lambda model: nn.Sequential(*map(compiled, model)),
    "compiled DDP": lambda model: compiled(nn.parallel.DistributedDataParallel(model)),
}


@on_every_path
@pytest.mark.parametrize("kind", [Plain, Scaled])
@pytest.mark.usefixtures("process_group")
def test_names_match_across_any_wrappers(pool, load, kind):
    for trainer, wrap in WRAPPERS.items():
        pool.publish(trainer, wrap(stack(2, kind)).state_dict())
    for trainer in WRAPPERS:
        for wrap in WRAPPERS.values():
            load(pool, trainer, model := wrap(stack(1, kind)))
            with torch.compiler.set_stance("force_eager"):
                assert torch.equal(model(X), stack(2, kind)(X))


def with_lora(model):
    torch.manual_seed(5)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def other_llama():
    model = build("llama")
    for parameter in model.parameters():
        parameter.add_(torch.rand_like(parameter) / 8)
    return model


@on_every_path
@pytest.mark.parametrize("version", ["checkpoint", "base", "with adapter"])
def test_a_peft_model_takes_its_base_and_keeps_or_takes_its_adapter(
    start_node, tmp_path, load, version
):
    trained = other_llama()
    trained.save_pretrained(tmp_path)
    pool = towline.Pool(start_node(f"checkpoint={tmp_path}").address)
    pool.publish("base", trained.state_dict())
    reference, model = with_lora(trained), with_lora(build("llama"))
    if version == "with adapter":
        for parameter in reference.parameters():
            parameter.mul_(2 if parameter.requires_grad else 1)
        pool.publish(version, reference.state_dict())
    load(pool, version, model)
    ids = torch.tensor([[1, 5, 9]])
    assert torch.equal(model(ids).logits, reference(ids).logits)


def test_an_adapter_is_not_dropped_by_a_model_without_one(pool):
    pool.publish("m", with_lora(other_llama()).state_dict())
    with pytest.raises(towline.MismatchError, match=r"lora_A.*would drop"):
        pool.pull("m", into=build("llama"))
    model = pool.pull("m", into=build("llama"), strict=False)
    assert_same(model.state_dict(), other_llama().state_dict())


class Int8(torch.Tensor):
    """A weight that is quantised by rows, in the manner of torchao's."""

    @staticmethod
    def __new__(cls, codes, scales):
        self = cls._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype, device=codes.device)
        self.codes, self.scales = codes, scales
        return self

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(parts, _context, _shape, _strides):
        return Int8(parts["codes"], parts["scales"])

    @classmethod
    def __torch_dispatch__(cls, operator, _types, arguments, keywords=None):
        weight = arguments[0]
        if operator is torch.ops.aten.t.default:
            return (weight.codes * weight.scales).t()
        if operator is torch.ops.aten._to_copy.default:
            return Int8(*(each.to(keywords["device"]) for each in (weight.codes, weight.scales)))
        made = Int8(operator(weight.codes), operator(weight.scales))
        return return_and_correct_aliasing(operator, arguments, keywords or {}, made)


def quantised(seed, kind):
    def block():
        layer = kind()
        codes = torch.randint(-127, 127, (8, 8), dtype=torch.int8)
        layer.weight = nn.Parameter(Int8(codes, torch.rand(8, 1) / 100), requires_grad=False)
        return layer

    return stack(seed, block)


@on_every_path
@pytest.mark.parametrize("kind", [Plain, Scaled])
def test_quantised_subclasses_also_on_meta(pool, load, kind):
    reference = quantised(2, kind)
    pool.publish("m", reference.state_dict())
    if load in OFF_META:
        with towline.meta_parameters():
            model = quantised(1, kind)
        assert model[0].weight.codes.is_meta
    else:
        model = quantised(1, kind)
    weight = model[0].weight
    load(pool, "m", model)
    assert model[0].weight is weight
    assert (type(weight), weight.device.type) == (Int8, "cpu")
    assert torch.equal(model(X), reference(X))


def tied(seed):
    model = stack(seed)
    model[2].weight = model[0].weight
    return model


@on_every_path
def test_a_tie_is_kept_where_the_values_are_equal(pool, load):
    pool.publish("m", {name: each.clone() for name, each in tied(2).state_dict().items()})
    load(pool, "m", model := tied(1))
    assert model[2].weight is model[0].weight
    assert torch.equal(model(X), tied(2)(X))


@on_every_path
def test_a_tie_that_the_source_lacks_is_undone_or_refused(pool, load):
    pool.publish("m", stack(2).state_dict())
    model = tied(1)
    if load in OFF_META:
        load(pool, "m", model)
    else:
        with pytest.raises(towline.MismatchError, match=r"'0\.weight' and '2\.weight' are tied"):
            load(pool, "m", model)
    assert torch.equal(model(X), (stack(2) if load in OFF_META else tied(1))(X))


@pytest.mark.parametrize("load", OFF_META)
def test_a_tie_stays_if_the_load_fails_or_cannot_undo_it(pool, load):
    pool.publish("m", stack(2).state_dict() | {"1.bias": torch.ones(9)})
    with pytest.raises(towline.MismatchError, match=r"1\.bias"):
        load(pool, "m", model := tied(1))
    assert model[2].weight is model[0].weight

    pool.publish("m", stack(2).state_dict())
    model[2] = model[0]
    with pytest.raises(towline.MismatchError, match="are tied in the model"):
        load(pool, "m", model)
    with pytest.raises(towline.MismatchError, match="are tied in the model"):
        pool.pull("m", into=tied(1).state_dict())


class Balanced(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("balance", torch.randn(8))

    def forward(self, x):
        return nn.functional.linear(x, self.weight.float(), self.bias.float()) + self.balance


@pytest.mark.parametrize("streamed", [False, True])
def test_tensors_that_were_rebound_recast_or_wrapped_get_the_new_version(pool, streamed):
    for seed in (1, 2):
        pool.publish("m", stack(seed, Balanced).state_dict())
    model, reference = stack(0, Balanced), stack(2, Balanced)
    if streamed:
        update = towline.offload(model, pool.open("m", 1)).update
    else:
        update = towline.Reloader(model).reload
    model[0].balance = model[0].balance + 1
    model[0].weight = nn.Parameter(torch.ones(8, 8))
    for each in (model, reference):
        each[1].balance = each[1].balance.half()
        each[1].weight.data = (each[1].weight if each is reference else torch.ones(8, 8)).bfloat16()
    model[2] = checkpoint_wrapper(model[2])
    update(pool["m"])
    assert torch.equal(model(X), reference(X))
    assert_same(model.state_dict(), reference.state_dict())


class Headless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8, bias=False)
        self.blocks = stack(1, blocks=2)


@on_every_path
@pytest.mark.parametrize(
    "extra",
    ["blocks.2.weight", "blocks.0.weight_scale_inv", "blocks.1.gate.weight", "norm.bias"],
)
def test_what_belongs_to_the_model_is_not_dropped_in_silence(pool, load, extra):
    pool.publish("m", Headless().state_dict() | {extra: torch.ones(8)})
    with pytest.raises(towline.MismatchError, match=f"version 1 of 'm'.*'{extra}'.*`strict`"):
        load(pool, "m", Headless())
    load(pool, "m", Headless(), strict=False)


@on_every_path
def test_a_whole_unused_head_is_logged_once(pool, load, caplog):
    pool.publish("m", Headless().state_dict() | {"head.0.weight": X, "steps": X})
    load(pool, "m", Headless())
    assert len(logged(caplog, "no use for 2 of the tensors of version 1 of 'm'")) == 1


def test_a_mapping_slices_or_skip_ask_for_a_part(pool):
    pool.publish("m", stack(2, blocks=6).state_dict())
    expected = stack(2).state_dict()
    assert_same(pool.pull("m", into=stack(1).state_dict()), expected)
    assert_same(pool.pull("m", into=stack(1), slices={"0.bias": "0.bias"}).state_dict(), expected)
    towline.Reloader(model := stack(1), skip=["2.bias"]).reload(pool["m"])
    assert_same(model.state_dict(), expected | {"2.bias": stack(1)[2].bias})


@on_every_path
@pytest.mark.parametrize("kind", [Plain, Scaled])
def test_another_dtype_needs_cast(pool, load, kind):
    pool.publish("m", stack(2, kind).state_dict())
    with pytest.raises(towline.MismatchError, match="its dtype is float32"):
        load(pool, "m", stack(1, kind).bfloat16())
    load(pool, "m", model := stack(1, kind).bfloat16(), cast=True)
    assert_same(model.state_dict(), stack(2, kind).bfloat16().state_dict())


def test_a_budget_counts_the_buffers_of_a_cast(pool):
    def least(dtype):
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
        pool.publish("m", copy.deepcopy(model).to(dtype).state_dict())
        with pytest.raises(towline.InvalidArgumentError, match="too small") as refusal:
            towline.offload(model.bfloat16(), pool["m"], cast=True, budget=1)
        return int(str(refusal.value).split("(")[-1].split()[0])

    assert (least(torch.bfloat16), least(torch.float32)) == (2 * 64 * 64, (2 + 4) * 64 * 64)


@pytest.mark.parametrize("load", OFF_META)
def test_a_hook_of_a_model_on_meta_cannot_read_what_is_not_there(pool, load):
    pool.publish("m", stack(2).state_dict())
    with towline.meta_parameters():
        model = stack(1)

    def add_old_bias(module, state, prefix, *_):
        state[f"{prefix}bias"] = state[f"{prefix}bias"] + module.bias

    model[0].register_load_state_dict_pre_hook(add_old_bias)
    with pytest.raises(towline.InvalidArgumentError, match=r"loader reads a tensor.*meta"):
        load(pool, "m", model)
    assert model[0].bias.is_meta


def test_slices_select_from_and_stack_into_packed_experts(pool):
    packed = {"gate_up": torch.randn(3, 8, 5), "down": torch.randn(5, 3, 4)}
    apart, slices = {}, {}
    for e in range(3):
        apart[f"{e}.gate"], apart[f"{e}.up"] = packed["gate_up"][e].chunk(2)
        apart[f"{e}.down"] = packed["down"][:, e]
        slices[f"{e}.gate"] = Slice("gate_up").select(0, e).split(0, 0, 2)
        slices[f"{e}.up"] = Slice("gate_up").narrow(1, 4, 4).select(0, e - 3)
        slices[f"{e}.down"] = Slice("down").select(-2, e)
    stacked = {
        "gate_up": Stacked(*(Fused(f"{e}.gate", f"{e}.up") for e in range(3))),
        "down": Stacked(*(f"{e}.down" for e in range(3)), dim=-2),
    }
    for source, wanted, how in [(packed, apart, slices), (apart, packed, stacked)]:
        pool.publish("m", source)
        blank = {name: torch.zeros(each.shape) for name, each in wanted.items()}
        assert_same(pool.pull("m", into=blank, slices=how), wanted)
    for wrong, cause in [
        (Slice("0.up").select(0, 4), r"\[4, 5\] has no index 4 along dim 0"),
        (Stacked("0.up", "0.down"), "cannot be joined"),
        (Stacked("0.up", dim=3), "has no dim 3"),
    ]:
        with pytest.raises(towline.MismatchError, match=cause):
            pool.pull("m", into={"w": torch.zeros(5)}, slices={"w": wrong})


def test_a_parameter_that_is_rebound_to_its_own_view_follows_an_update_and_detach():
    model = stack(0)
    streamer = towline.offload(model, stack(1).state_dict())
    model[1].weight = nn.Parameter(model[1].weight.detach())
    streamer.update(stack(2).state_dict())
    assert torch.equal(model(X), stack(2)(X))
    streamer.detach()
    assert torch.equal(model(X), stack(2)(X))


def test_an_update_is_refused_if_a_streamed_weight_could_not_get_it():
    model = stack(0)
    streamer = towline.offload(model, stack(1).state_dict(), strict=False)
    last = model.pop(2)
    with pytest.raises(towline.InvalidArgumentError, match=r"'2\.weight' is streamed, but"):
        streamer.update(stack(2).state_dict())
    assert torch.equal(model.append(last)(X), stack(1)(X))
    last.weight = nn.Parameter(last.weight.detach().t())
    with pytest.raises(towline.InvalidArgumentError, match=r"'2\.weight' has become another view"):
        streamer.update(stack(2).state_dict())


def test_one_recast_tensor_does_not_allow_a_cast_of_the_others(pool):
    pool.publish("m", stack(1).state_dict() | {"2.weight": torch.ones(8, 8, dtype=torch.int8)})
    reloader = towline.Reloader(model := stack(0))
    model[0].bias.data = model[0].bias.data.half()
    with pytest.raises(towline.MismatchError, match=r"'2\.weight'"):
        reloader.reload(pool["m"])


class Versioned(Plain):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < self._version:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].t()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("keep", [lambda state: state, dict], ids=["with versions", "without"])
def test_a_loader_sees_the_versions_in_a_state_dict(keep):
    state = keep(stack(1, Versioned).state_dict())
    model, reference = stack(0, Versioned), stack(0, Versioned)
    reference.load_state_dict(state)
    towline.offload(model, state)
    assert torch.equal(model(X), reference(X))
