"""From a question to a model's inputs, and to the reader of its task. Its class and its outputs show what that is."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pipeline.checkpoints.model_folder import read_json
from pipeline.contract.metadata import Metadata
from pipeline.data import media
from pipeline.errors import InputError, listing
from pipeline.family.protocol import Answer, ComponentRun, Question
from pipeline.recipes.huggingface.runtime import model_config
from pipeline.recipes.huggingface.runtime.answering import heads, processors
from pipeline.recipes.huggingface.runtime.answering.ctc import Ctc
from pipeline.recipes.huggingface.runtime.answering.generation import generated
from pipeline.recipes.huggingface.runtime.answering.whisper import Whisper
from pipeline.recipes.huggingface.runtime.engines import Arrays, Engines
from pipeline.recipes.huggingface.runtime.generating import settings as generation_settings
from pipeline.recipes.huggingface.runtime.generating.settings import GenerationSettings
from pipeline.recipes.huggingface.runtime.model_config import ModelConfig, read_config
from pipeline.recipes.huggingface.runtime.processors.carried import plain_processors_in
from pipeline.recipes.huggingface.runtime.processors.sound import Sound, too_long
from pipeline.recipes.huggingface.runtime.processors.tokenizer import Encoding
from pipeline.recipes.huggingface.runtime.sentence_settings import settings_in
from pipeline.runtime.images import read_image

logger = logging.getLogger(__name__)

#: The wirings under which a step of generation is the model's own forward on its tokens so far.
_GENERATING_WIRINGS = ("causal", "seq2seq", "cached")
#: These are given a mask token after the prompt, and predict that.
_GENERATE_OTHERWISE = ("xlm", "flaubert", "xlnet")


class Answerer:
    """A bundle's engines with its processors, which are loaded once. Call it with a `Question`."""

    def __init__(self, folder: Path, metadata: Metadata, runs: Mapping[str, ComponentRun]) -> None:
        if metadata.wiring.paths not in ({}, {"model": ""}):
            raise InputError(
                f"this bundle holds only {', '.join(metadata.components)} of its model.",
                "Attach it to the model, or build it without `components`.",
            )
        self._engines = Engines(metadata, runs)
        self._config_json = read_json(folder / model_config.FILE)
        self._config = read_config(ModelConfig, self._config_json, model_config.FILE)
        self._task = model_config.task_in(self._config.architecture)
        sentence = settings_in(folder)
        self._activation = self._config.activation(sentence.activation if sentence else None)

        first = ["encoder"] if "encoder" in self._engines else list(runs)
        self._takes = {name for component in first for name in self._engines.inputs_of(component)}
        self._hears = not self._takes.isdisjoint(("input_features", "input_values"))
        gives = {tensor.name for spec in metadata.components.values() for tensor in spec.outputs}
        self._embeds = "sentence_embedding" in gives
        generation_file = folder / generation_settings.FILE
        self._generates = generation_file.exists() and not self._embeds and self._task != "CTC"
        self._generation_json = read_json(generation_file) if self._generates else {}

        plain = plain_processors_in(folder)
        self._alphabet = plain.alphabet
        if "input_ids" in self._takes or self._generates or (self._task == "CTC" and not plain.alphabet):
            self._tokenizer = processors.load_tokenizer(folder, plain)
        if "pixel_values" in self._takes:
            self._image_processor = processors.load_image_processor(folder)
        if self._hears:
            self._extractor = processors.load_extractor(folder, plain)

    def __call__(self, question: Question) -> Answer:
        """`text`, `labels` with their scores, an `embedding` or a `similarity`.

        Raises:
            InputError: The model does not take the question, or gives none of those.
        """
        self._assert_takes(question)
        inputs: Arrays = {}
        if question.audio:
            sound = _read_sound(question.audio, self._extractor.sampling_rate)
            if self._task == "CTC":
                spell = self._alphabet.decode if self._alphabet else self._tokenizer.spell
                ctc = Ctc(self._engines, self._config_json, self._extractor, self._alphabet, spell)
                return ctc.transcribe(sound, question.timestamps)
            if self._is_whisper:
                whisper = Whisper(
                    self._engines, self._config_json, self._generation_json, self._extractor, self._tokenizer
                )
                return whisper.transcribe(sound, question)
            inputs |= self._features(sound)
        image_size = (0, 0)
        if question.image:
            image = read_image(question.image)
            image_size = image.size
            tensors = self._image_processor(images=image, return_tensors="pt")
            inputs |= {name: np.asarray(tensor) for name, tensor in tensors.items() if name in self._takes}
        encoding = Encoding({})
        cut_at = None
        if question.text is not None:
            encoding, cut_at = self._encoded(question.text, question.text_pair)
            inputs |= self._text_inputs(encoding, question)
        if self._generates:
            settings = GenerationSettings.from_json(self._generation_json)
            return generated(self._engines, self._tokenizer, settings, inputs, question.max_new_tokens)
        answer = self._read(inputs, encoding, question.text_pair, image_size)
        if cut_at is None:
            return answer
        logger.warning("the text was cut to %d tokens, as sentence-transformers cuts it for this model.", cut_at)
        return answer | {"input_cut_at": cut_at}

    @property
    def _is_whisper(self) -> bool:
        return self._generates and self._config.model_type == "whisper"

    def _assert_takes(self, question: Question) -> None:
        name = self._config.architecture
        wanted = {
            "--text": "input_ids" in self._takes,
            "--image": "pixel_values" in self._takes,
            "--audio": self._hears,
        }
        given = {"--text": question.text is not None, "--image": bool(question.image), "--audio": bool(question.audio)}
        if wanted != given:
            flags = " and ".join(flag for flag in wanted if wanted[flag]) or listing(sorted(self._takes))
            raise InputError(f"{name} takes {flags}.", "Pass that and no more, or use it from Python.")
        if any(text is not None and not text.strip() for text in (question.text, question.text_pair)):
            raise InputError("the text is empty.", "Give --text some words.")
        takes_one = self._embeds or self._generates or question.image or question.audio
        if question.text_pair is not None and takes_one:
            raise InputError(f"{name} takes one text, not a pair.", "Give --text once.")
        if question.max_new_tokens and not self._generates:
            raise InputError(f"{name} does not generate text.", "Leave out --max-new-tokens.")
        if question.language is not None and not (self._is_whisper and self._hears):
            raise InputError(f"{name} takes no language: only Whisper does.", "Leave out --language.")
        if question.timestamps and not (self._hears and (self._is_whisper or self._task == "CTC")):
            raise InputError(f"{name} gives no timestamps: only Whisper and CTC models do.", "Leave out --timestamps.")
        is_plain = self._engines.metadata.wiring.kind in _GENERATING_WIRINGS
        if self._generates and (not is_plain or self._config.model_type in _GENERATE_OTHERWISE):
            raise InputError(
                f"this bundle's graph does not take the calls with which {name} generates.",
                "Take its logits from bundle.run in Python. If it was built with model.sample, leave that out.",
            )

    def _features(self, sound: Sound) -> Arrays:
        """For a model that hears a sound in one piece."""
        features = self._extractor.features(sound)
        specs = self._engines.inputs_of("encoder" if "encoder" in self._engines else "model")
        is_too_long = len(sound) > (self._engines.longest("audio_len") or len(sound))
        for name in features.keys() & specs.keys():
            sizes = zip(features[name].shape[1:], specs[name].shape[1:], strict=False)
            is_too_long |= any(isinstance(most, int) and size > most for size, most in sizes)
        if is_too_long:
            raise too_long(len(sound) / self._extractor.sampling_rate)
        return features

    def _encoded(self, text: str, pair: str | None) -> tuple[Encoding, int | None]:
        """With the length at which it was cut. Only sentence-transformers cuts: the engine refuses any other text."""
        settings = self._tokenizer.settings
        if self._generates and settings.chat_templates and "encoder" not in self._engines:
            return self._tokenizer.encode_chat(text), None
        whole = self._tokenizer.encode(text, pair)
        if not whole.ids:
            raise InputError("the model's tokenizer finds no token in the text.", "Give --text some words.")
        if settings.cut_at is None or len(whole.ids) <= settings.cut_at:
            return whole, None
        return self._tokenizer.encode(text, pair, cut_at=settings.cut_at), settings.cut_at

    def _text_inputs(self, encoding: Encoding, question: Question) -> Arrays:
        length = len(encoding.ids)
        rows = {"attention_mask": [1] * length, "token_type_ids": [0] * length, **encoding.inputs}
        drops_segments = "token_type_ids" not in self._takes and self._config.type_vocab_size > 1
        if drops_segments and question.text_pair is not None and any(rows["token_type_ids"]):
            raise InputError(
                "this bundle takes no token_type_ids, by which the model tells the texts of a pair apart.",
                "Give --text once, or build again with them in the sample.",
            )
        inputs: Arrays = {name: np.array([row], np.int64) for name, row in rows.items()}
        longest = self._engines.longest("seq_len")
        if not question.image or self._generates or longest is None:
            return inputs
        # A text tower may pool its last position, and is then trained on texts padded to its full length.
        settings = self._tokenizer.settings
        missing = max(longest - length, 0)
        sides = (missing, 0) if settings.padding_side == "left" else (0, missing)
        fills = {"input_ids": settings.pad_token_id or 0}
        return {name: np.pad(row, ((0, 0), sides), constant_values=fills.get(name, 0)) for name, row in inputs.items()}

    def _read(self, inputs: Arrays, encoding: Encoding, pair: str | None, image_size: tuple[int, int]) -> Answer:
        engines = self._engines
        if engines.metadata.wiring.kind == "towers":
            features = [heads.row_of(engines.run(tower, inputs), "pooler_output") for tower in ("text", "vision")]
            return heads.similarity(*features)
        outputs = engines.run("model", inputs) if "model" in engines else {}
        labels = self._config.labels
        if "sentence_embedding" in outputs:
            return heads.embedding(outputs, "sentence_embedding")
        if "logits_per_image" in outputs:
            return heads.similarity(heads.row_of(outputs, "image_embeds"), heads.row_of(outputs, "text_embeds"))
        if "pred_boxes" in outputs and "pixel_values" in inputs:
            return heads.objects(outputs, self._image_processor, image_size, labels)
        if "start_logits" in outputs:
            return heads.span(outputs, encoding, pair)
        if self._task == "MaskedLM":
            return heads.masked_word(heads.row_of(outputs, "logits"), encoding, self._tokenizer)
        if self._task == "TokenClassification":
            return heads.tags(heads.row_of(outputs, "logits"), encoding, self._tokenizer, labels, self._activation)
        if "logits" in outputs and outputs["logits"].ndim == 2:
            return heads.classes(heads.row_of(outputs, "logits"), labels, self._activation)
        if "pooler_output" in outputs:
            return heads.embedding(outputs, "pooler_output")
        raise InputError(
            f"{self._config.architecture} gives {listing(outputs) or 'hidden states'}, which is no label, text or "
            "embedding.",
            "Call bundle.run or bundle.model() from Python.",
        )


def _read_sound(path: Path, rate: int) -> Sound:
    try:
        sound: Sound = media.read_audio(path, rate)
    except ImportError as error:
        raise InputError(
            "reading a sound needs PyAV, which is not installed.",
            "Run `pip install av`, or install the runtime with its extra audio.",
        ) from error
    return sound
