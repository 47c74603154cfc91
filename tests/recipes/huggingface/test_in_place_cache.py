"""A KV cache that is written in place: its sizes, its chunks and its beams, on the CPU and on the stand-in of a GPU."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
import transformers as hf

from pipeline import InputError, load_bundle
from pipeline.backends.device.memory import ALIGNMENT, Pool
from pipeline.backends.onnxruntime.cache_products import read_cache_in_place
from pipeline.backends.tensorrt import targets
from pipeline.recipes.huggingface.export import kv_cache_parts
from pipeline.recipes.huggingface.runtime.kv_cache import cache_keyword
from pipeline.runtime import kv_cache
from tests.backends.stand_in import Machine
from tests.export.workbench import run_subject
from tests.recipes.huggingface import families

DECODER = families.TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
DECODER |= {"max_position_embeddings": 48, "initializer_range": 0.2, "pad_token_id": 1, "eos_token_id": None}
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
IDS = torch.randint(3, 60, (3, 21), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(21) >= torch.tensor([[0], [11], [2]])).long()


def built(folder, config, *, engine=False):
    """The output folder, and the model as transformers loads it. A prompt is divided into chunks of 8."""
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    families.tokenizer().save_pretrained(folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kv_cache_parts, "CHUNK", 8)
        patch.setattr(kv_cache, "_LEAST_SLOTS", 4)
        subject = families.subject_in(folder / "model", kv_cache=True)
        run_subject(folder, subject, engine=engine, recipe="huggingface", kv_cache=True, batch_size=1)
    return folder / "out", hf.AutoModelForCausalLM.from_pretrained(folder / "model")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return built(tmp_path_factory.mktemp("llama"), hf.LlamaConfig(**DECODER), engine=True)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_SLOTS", 4)


@pytest.fixture
def machine(llama, monkeypatch):
    monkeypatch.setattr(targets, "why_cannot_run", lambda _: None)
    return Machine().learn(llama[0]).install(monkeypatch, "tensorrt-rtx")


@pytest.fixture(params=["cpu", "gpu"])
def bundle(request, llama):
    if request.param == "gpu":
        request.getfixturevalue("machine")
    with load_bundle(llama[0] / ("onnx" if request.param == "cpu" else "engines"), cuda_graphs=True) as loaded:
        yield loaded


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_generates(model, original, ids, **options):
    expected = copy.deepcopy(original).generate(ids, **GREEDY | options)
    actual = model.generate(ids, **GREEDY | options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)


def in_place_of(out):
    return json.loads((out / "onnx/export_metadata.json").read_text())["wiring"]["in_place"]


def test_padded_rows_and_beams_generate_as_in_pytorch_until_the_cache_is_full(bundle, llama):
    assert_generates(bundle.model(), llama[1], IDS, attention_mask=MASK, max_new_tokens=28)
    assert_generates(bundle.model(), llama[1], IDS[:1, :3], num_beams=3, max_new_tokens=8)


def test_forward_gives_any_logits_of_a_prompt_in_chunks(bundle, llama):
    expected = llama[1](IDS).logits
    places = torch.tensor([20, 0, -2, 9, 1, 9])
    assert_close(bundle.model()(IDS).logits, expected)
    assert_close(bundle.model()(IDS, logits_to_keep=places).logits, expected[:, places])


def test_a_cache_can_be_copied_cropped_and_edited(bundle, llama):
    def story(model):
        keyword = cache_keyword(model)
        cache = model(IDS[:1, :9], use_cache=True)[keyword]
        kept = copy.deepcopy(cache)
        logits = [model(IDS[:1, 9:12], **{keyword: cache}).logits, model(IDS[1:2, :2], **{keyword: kept}).logits]
        cache.crop(-5)
        logits.append(model(IDS[2:, :2], **{keyword: cache}).logits)
        cache.layers[1].values.zero_()
        logits.append(model(IDS[2:, :2], **{keyword: cache}).logits)
        hiding_one = (torch.arange(12) != 3).long()[None]
        logits.append(model(IDS[2:, :1], attention_mask=hiding_one, **{keyword: cache}).logits)
        return logits, cache.layers[0].keys

    with torch.no_grad():
        assert_close(story(bundle.model()), story(llama[1]))


def test_a_call_that_fails_in_a_later_chunk_leaves_the_cache_as_it_was(bundle, llama, monkeypatch):
    def fail_the_second_time(*_):
        if next(turns):
            raise InputError("no result")

    model = bundle.model()
    keyword = cache_keyword(model)
    cache = model(IDS[:1, :3], use_cache=True)[keyword]
    turns = iter([False, True])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="no result"):
        patch.setattr(kv_cache.values, "check_outputs", fail_the_second_time)
        model(IDS[1:2], **{keyword: cache})
    assert_close(model(IDS[:1, 3:5], **{keyword: cache}).logits, llama[1](IDS[:1, :5]).logits[:, 3:])


def test_rows_can_be_reordered_after_a_call_that_failed_in_a_later_row(bundle, llama, monkeypatch):
    def fail_the_second_time(*_):
        if next(turns):
            raise InputError("no result")

    model = bundle.model()
    keyword = cache_keyword(model)
    cache = model(IDS[:2, :3], use_cache=True)[keyword]
    turns = iter([False, True])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="no result"):
        patch.setattr(kv_cache.values, "check_outputs", fail_the_second_time)
        model(IDS[:2, 3:9], **{keyword: cache})
    cache.reorder_cache(torch.tensor([1, 0]))
    swapped = IDS[[1, 0]]
    assert_close(model(swapped[:, 3:5], **{keyword: cache}).logits, llama[1](swapped[:, :5]).logits[:, 3:])


@pytest.mark.parametrize("prompt", [1, 17])
def test_only_the_token_and_its_logits_pass_between_host_and_device(machine, llama, prompt):
    moved = []

    def note(ids, scores):
        moved.append(machine.bytes_moved)
        return scores

    with load_bundle(llama[0], cuda_graphs=True) as loaded:
        loaded.model().generate(IDS[:1, :prompt], max_new_tokens=30, do_sample=False, logits_processor=[note])
        before = machine.bytes_moved
        loaded.answer("the a of", max_new_tokens=11)
        between = machine.bytes_moved
        loaded.answer("the a of", max_new_tokens=31)
    # The token, its position, the place of its logits, and its mask for the engine and for the cache.
    for_a_token = 5 * 8 + 4 * DECODER["vocab_size"]
    assert set(np.diff(moved)) == {for_a_token}
    assert (machine.bytes_moved - between) - (between - before) == 20 * for_a_token


def test_a_cache_takes_the_memory_of_its_greatest_size_and_one_tensor_more(machine, llama, monkeypatch):
    """Prompts in chunks near the greatest length change the size most often."""
    pools = []
    empty = Pool.empty

    def note(pool, shape, dtype):
        pools.append(pool)
        return empty(pool, shape, dtype)

    with load_bundle(llama[0], cuda_graphs=True) as loaded:
        monkeypatch.setattr(Pool, "empty", note)
        for prompt in (3, 46):
            loaded.model().generate(IDS.reshape(1, -1)[:, :prompt], max_new_tokens=49 - prompt, do_sample=False)
        # The first request is for the empty cache.
        taken = sum(machine.blocks[address][0] for address in pools[0]._addresses)
    width = DECODER["hidden_size"] // DECODER["num_attention_heads"]
    tensor = 4 * DECODER["num_key_value_heads"] * DECODER["max_position_embeddings"] * width
    full = 2 * DECODER["num_hidden_layers"] * tensor
    # Masks and empty tensors take a few of the smallest blocks.
    assert full <= taken <= full + tensor + 12 * ALIGNMENT


def test_steps_run_in_their_own_profile_and_replay_as_a_cuda_graph(machine, llama, monkeypatch):
    """With `chained`, RTX leaves the capture to the runtime, as TensorRT always does."""
    from pipeline.backends.tensorrt.context import Context

    def as_chained(context, options):
        configure(context, type(options)(cuda_graphs=True, chained=True))

    configure = Context._configure_rtx
    monkeypatch.setattr(Context, "_configure_rtx", as_chained)
    with load_bundle(llama[0], cuda_graphs=True) as loaded:
        for _ in range(2):
            machine.calls.clear()
            assert_generates(loaded.model(), llama[1], IDS[:1, :19], max_new_tokens=29)
            # The cache has 32 slots and then 47. Each size takes one ordinary run before its capture.
            assert (machine.calls.count("capture"), machine.calls.count("replay")) == (2, 26)
    assert [call for call in machine.calls if call.startswith("profile")] == ["profile 0", "profile 1"]


def test_torch_leaves_the_cores_to_an_engine_on_the_cpu_while_it_generates(llama):
    seen = []

    def note(ids, scores):
        seen.append(torch.get_num_threads())
        return scores

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with load_bundle(llama[0] / "onnx") as loaded:
            loaded.model().generate(IDS[:1, :3], max_new_tokens=2, logits_processor=[note])
        assert (seen, torch.get_num_threads()) == ([1, 1], 3)
    finally:
        torch.set_num_threads(before)


def test_onnx_runtime_copies_no_cache(llama):
    model = onnx.load(llama[0] / "onnx/model.onnx", load_external_data=False)
    read_cache_in_place(model)
    readers = {node.op_type for node in model.graph.node if any(name.startswith("past.") for name in node.input)}
    assert readers == {"MatMul", "Transpose", "Shape"}


@pytest.mark.slow
def test_two_profiles_share_one_copy_of_the_weights(tmp_path):
    out, original = built(
        tmp_path, hf.LlamaConfig(**DECODER | {"hidden_size": 256, "intermediate_size": 2048}), engine=True
    )
    # Each profile has kernels of its own, which take a quarter as much as these weights.
    assert (out / "engines/model.engine").stat().st_size < 1.75 * 4 * original.num_parameters()


LONG = {"original_max_position_embeddings": 16, "short_factor": [1.0, 1.0], "long_factor": [2.0, 5.0]}
OTHERS = {
    "longrope": (
        hf.Phi3Config(
            **DECODER, original_max_position_embeddings=16, rope_parameters={"rope_type": "longrope", **LONG}
        ),
        {"free_slots": "masked", "chunk": None, "recomputed_after": 16, "ties_rows": True},
    ),
    "dynamic": (
        hf.LlamaConfig(**DECODER, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}),
        {"free_slots": "masked", "chunk": 8, "recomputed_after": None, "ties_rows": False},
    ),
    "window": (
        hf.MistralConfig(**DECODER, sliding_window=5),
        {"free_slots": "moved", "chunk": 8, "recomputed_after": None, "ties_rows": False},
    ),
}


@pytest.mark.parametrize("name", ["longrope", *(pytest.param(name, marks=pytest.mark.slow) for name in [*OTHERS][1:])])
def test_a_decoder_whose_attention_depends_on_lengths_is_right_across_them(tmp_path, name):
    config, layout = OTHERS[name]
    out, original = built(tmp_path, config)
    assert in_place_of(out) == layout
    with load_bundle(out) as loaded:
        for length in (3, 11, 21):
            assert_generates(loaded.model(), original, IDS[:1, :length], max_new_tokens=10)
        assert_generates(loaded.model(), original, IDS[:1, :14], max_new_tokens=6, num_beams=2)
        ids = families.tokenizer()("the a of", return_tensors="pt")["input_ids"]
        (tokens,) = original.generate(ids, max_new_tokens=40, do_sample=False)
        expected = families.tokenizer().decode(tokens[ids.shape[1] :], skip_special_tokens=True)
        assert loaded.answer("the a of", max_new_tokens=40)["text"].strip() == expected.strip()
        if layout["ties_rows"]:
            with pytest.raises(InputError, match="Build with --batch-size 3"):
                loaded.model().generate(IDS, attention_mask=MASK, max_new_tokens=2)
        else:
            assert_generates(loaded.model(), original, IDS, attention_mask=MASK, max_new_tokens=10)
