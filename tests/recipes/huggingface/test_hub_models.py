"""Pretrained models, from a copy of their folder that is deleted before their bundle is used."""

import shutil
import wave

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from pipeline import load_bundle
from pipeline.checkpoints import hub
from tests.support import enginesmith

pytestmark = pytest.mark.slow

GREEDY = {"do_sample": False, "num_beams": 1, "max_new_tokens": 24}


def built(name, folder, *flags):
    """Build RTX engines, and then the bundle that runs here."""
    copy = shutil.copytree(hub.resolve(name, None)[0], folder / "checkpoint")
    for backend in ("tensorrt-rtx", "onnxruntime"):
        enginesmith("build", "--model", copy, "--backend", backend, "-o", folder / backend, *flags).assert_ok()
    shutil.rmtree(copy)
    assert all(path.stat().st_size <= 16 << 20 for path in folder.glob("*/engines/*.samples.safetensors"))
    return folder / "onnxruntime"


def answer(bundle, *flags):
    return enginesmith("run", bundle, "--json", *flags).assert_ok().json


def test_one_bundle_of_minilm_gives_the_library_s_embeddings_at_each_batch(tmp_path):
    library, name = pytest.importorskip("sentence_transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    path, texts = built(name, tmp_path, "--batch-size", "1,8,32"), [f"a {'very ' * n}long day" for n in range(32)]
    expected = library.SentenceTransformer(name).encode(texts)
    with load_bundle(path) as bundle:
        for count in range(1, 33):
            inputs = dict(bundle.processor()(texts[:count], padding=True, return_tensors="np"))
            np.testing.assert_allclose(bundle["model"].run(inputs)["sentence_embedding"], expected[:count], atol=1e-5)
    np.testing.assert_allclose(answer(path, "--text", texts[3])["embedding"], expected[3], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "kind", "text", "word"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, "What is the capital of France?", "Paris"),
        ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, "translate English to German: The house is small.", "Haus"),
    ],
    ids=["smollm2", "t5"],
)
def test_a_language_model_gives_pytorch_s_greedy_tokens(tmp_path, name, kind, text, word):
    path, original = built(name, tmp_path, "--kv-cache"), kind.from_pretrained(name, dtype=torch.float32)
    with load_bundle(path) as bundle:
        inputs = bundle.processor()([text, "Once upon a time"], padding=True, padding_side="left", return_tensors="pt")
        assert torch.equal(bundle.model().generate(**inputs, **GREEDY), original.generate(**inputs, **GREEDY))
    assert word in answer(path, "--text", text)["text"]


def test_whisper_gives_pytorch_s_tokens_and_serves_the_speech_pipeline(tmp_path):
    name, time = "openai/whisper-tiny", np.arange(48000) / 16000
    path, original = built(name, tmp_path, "--kv-cache"), hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    sound = (np.sin(900 * time + 300 * np.sin(5 * time)) * np.sin(7 * time) * 9000).astype("<i2")
    with load_bundle(path) as bundle:
        model, processor = bundle.model(), bundle.processor()
        inputs = processor(sound / 32768, sampling_rate=16000, return_tensors="pt")
        assert torch.equal(model.generate(**inputs, **GREEDY), expected := original.generate(**inputs, **GREEDY))
        parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
        actual, wanted = (hf.pipeline("automatic-speech-recognition", each, **parts) for each in (model, original))
        assert actual(sound / 32768) == wanted(sound / 32768)
    with wave.open(str(tmp_path / "sound.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(sound.tobytes())
    text = answer(path, "--audio", tmp_path / "sound.wav", "--max-new-tokens", 24)["text"]
    assert text == processor.decode(expected[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text"), ("microsoft/resnet-50", "image")],
    ids=["text", "image"],
)
def test_a_classifier_gives_pytorch_s_labels(tmp_path, name, kind):
    path, given = built(name, tmp_path), "A quiet, lovely film." if kind == "text" else str(tmp_path / "picture.png")
    Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 60).save(tmp_path / "picture.png")
    expected = hf.pipeline(f"{kind}-classification", name)(given, top_k=5)
    assert answer(path, f"--{kind}", given)["labels"] == [
        each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected
    ]
