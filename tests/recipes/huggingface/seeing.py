"""Tiny models that take pictures beside their text, with their processors, saved as the real ones are."""

import contextlib
import functools

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pipeline.config import Config
from pipeline.family.installed import routed
from pipeline.family.source import Source
from pipeline.recipes.huggingface.recipe import load, locate
from pipeline.wiring.calls import invoke
from tests.export.workbench import run_subject
from tests.recipes.huggingface import families

SPECIAL = ["<s>", "<pad>", "</s>", "<image>", "<video>", "<start>", "<end>", "<soft>", "<fake_token_around_image>"]
SPECIAL += ["<end_of_utterance>", "<global-img>", *(f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2))]
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else PICTURE }}{% endfor %}\n{% endfor %}a:"
)
TEXT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TEXT |= {"intermediate_size": 24, "vocab_size": 272, "max_position_embeddings": 96, "initializer_range": 0.2}
TEXT |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
TOWER = families.IMAGE | {"num_hidden_layers": 2, "initializer_range": 0.2}
GRID = {"depth": 2, "num_heads": 2, "patch_size": 2, "spatial_merge_size": 2, "temporal_patch_size": 2}
GRID |= {"initializer_range": 0.2}
QWEN = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
SQUARE = {"height": 16, "width": 16}


def tokenizer(**names):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "padding_side": "left"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=names, **special)


def _template(picture="<image>"):
    return TEMPLATE.replace("PICTURE", repr(picture))


def llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**TOWER), text_config=hf.LlamaConfig(**TEXT), image_token_index=3
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 18}, crop_size=SQUARE)
    processor = hf.LlavaProcessor(images, tokenizer(), 8, "default", _template(), num_additional_image_tokens=1)
    return hf.LlavaForConditionalGeneration(config), [processor]


def llava_next():
    grids = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
    config = hf.LlavaNextConfig(
        vision_config=hf.CLIPVisionConfig(**TOWER), text_config=hf.LlamaConfig(**TEXT), image_token_index=3, **grids
    )
    images = hf.LlavaNextImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE, **grids)
    processor = hf.LlavaNextProcessor(images, tokenizer(), 8, "default", _template(), num_additional_image_tokens=1)
    return hf.LlavaNextForConditionalGeneration(config), [processor]


def smolvlm():
    config = hf.Idefics3Config(
        vision_config=TOWER | {"patch_size": 4}, text_config=TEXT | {"model_type": "llama"}, image_token_id=3
    )
    config.pad_token_id = 1
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = hf.Idefics3Processor(images, tokenizer(), image_seq_len=4, chat_template=_template())
    return hf.Idefics3ForConditionalGeneration(config), [processor]


def qwen_images():
    return hf.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 64, "longest_edge": 16 * 40})


def _qwen(model):
    """Its whole processor needs torchvision."""
    words = tokenizer(image_token="<image>", video_token="<video>")
    if not hf.utils.is_torchvision_available():
        return model, [qwen_images(), words]
    videos = hf.Qwen2VLVideoProcessor()
    return model, [hf.Qwen2VLProcessor(qwen_images(), words, videos, _template("<start><image><end>"))]


def qwen2():
    vision = GRID | {"embed_dim": 16, "hidden_size": 32, "mlp_ratio": 2}
    config = hf.Qwen2VLConfig(text_config=dict(QWEN_TEXT), vision_config=vision, **QWEN)
    return _qwen(hf.Qwen2VLForConditionalGeneration(config))


def qwen2_5():
    vision = GRID | {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 24}
    vision |= {"window_size": 8, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    config = hf.Qwen2_5_VLConfig(text_config=dict(QWEN_TEXT), vision_config=vision, **QWEN)
    return _qwen(hf.Qwen2_5_VLForConditionalGeneration(config))


def qwen3():
    vision = GRID | {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 24}
    vision |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    config = hf.Qwen3VLConfig(text_config=dict(QWEN_TEXT), vision_config=vision, **QWEN)
    return _qwen(hf.Qwen3VLForConditionalGeneration(config))


def glm4v():
    vision = GRID | {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 24, "image_size": 10}
    rotary = QWEN_TEXT["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    tokens = {"image_token_id": 3, "video_token_id": 4, "image_start_token_id": 5, "image_end_token_id": 6}
    config = hf.Glm4vConfig(text_config=TEXT | {"rope_parameters": rotary}, vision_config=vision, **tokens)
    images = hf.Glm4vImageProcessor(patch_size=2, size={"shortest_edge": 128, "longest_edge": 32 * 40})
    words = tokenizer(image_token="<image>", video_token="<video>")
    model = hf.Glm4vForConditionalGeneration(config)
    if not hf.utils.is_torchvision_available():
        return model, [images, words]
    return model, [hf.Glm4vProcessor(images, words, hf.Glm4vVideoProcessor(), _template("<start><image><end>"))]


def _pixtral(model, merge):
    """Its whole processor needs torchvision."""
    images = hf.PixtralImageProcessor(size={"longest_edge": 24}, patch_size={"height": 4, "width": 4})
    if not hf.utils.is_torchvision_available():
        return model, [images, tokenizer()]
    marks = {"image_token": "<image>", "image_break_token": "<start>", "image_end_token": "<end>"}
    return model, [hf.PixtralProcessor(images, tokenizer(), 4 // merge, merge, _template(), **marks)]


def mistral3():
    vision = hf.PixtralVisionConfig(**TOWER | {"image_size": 24, "patch_size": 2})
    config = hf.Mistral3Config(vision_config=vision, text_config=hf.MistralConfig(**TEXT), image_token_index=3)
    return _pixtral(hf.Mistral3ForConditionalGeneration(config), 2)


def pixtral():
    vision = hf.PixtralVisionConfig(**TOWER | {"image_size": 24, "patch_size": 4})
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=hf.MistralConfig(**TEXT),
        image_token_index=3,
        vision_feature_select_strategy="full",
    )
    return _pixtral(hf.LlavaForConditionalGeneration(config), 1)


def idefics2():
    resampler = {"hidden_size": 32, "resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 2}
    resampler |= {"resampler_head_dim": 8, "num_key_value_heads": 1, "initializer_range": 0.2}
    config = hf.Idefics2Config(
        vision_config=TOWER | {"image_size": 30, "patch_size": 3},
        text_config=TEXT | {"model_type": "mistral"},
        perceiver_config=resampler,
        image_token_id=3,
    )
    images = hf.Idefics2ImageProcessor(size={"shortest_edge": 8, "longest_edge": 30})
    processor = hf.Idefics2Processor(images, tokenizer(), image_seq_len=4, chat_template=_template())
    return hf.Idefics2ForConditionalGeneration(config), [processor]


def lfm2_vl():
    """Its first layer is a convolution. Its image processor needs torchvision, and cuts a large picture into tiles."""
    vision = {**TOWER, "model_type": "siglip2_vision_model", "patch_size": 2, "num_patches": 25}
    text = TEXT | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    config = hf.Lfm2VlConfig(vision_config=vision, text_config=text, image_token_id=3, projector_hidden_size=24)
    model = hf.Lfm2VlForConditionalGeneration(config)
    if not hf.utils.is_torchvision_available():
        return model, []
    sizes = {"encoder_patch_size": 2, "tile_size": 8, "max_tiles": 2, "min_image_tokens": 4, "max_image_tokens": 12}
    marks = {"image_start_token": "<start>", "image_end_token": "<end>", "image_thumbnail_token": "<soft>"}
    words = tokenizer(image_token="<image>", **marks)
    return model, [hf.Lfm2VlProcessor(hf.Lfm2VlImageProcessor(**sizes), words, _template())]


def aya_vision():
    vision = TOWER | {"model_type": "siglip_vision_model", "patch_size": 4, "vision_use_head": False}
    text = TEXT | {"model_type": "cohere2"}
    config = hf.AyaVisionConfig(
        vision_config=vision, text_config=text, image_token_index=7, alignment_intermediate_size=24
    )
    images = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=3)
    marks = {"start_of_img_token": "<start>", "end_of_img_token": "<end>", "img_patch_token": "<soft>"}
    marks |= {"tile_token": "T", "tile_global_token": "G", "chat_template": _template()}
    processor = hf.AyaVisionProcessor(images, tokenizer(), patch_size=8, img_size=16, **marks)
    return hf.AyaVisionForConditionalGeneration(config), [processor]


def gemma3():
    text = TEXT | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    tokens = {"boi_token_index": 5, "eoi_token_index": 6, "image_token_index": 7}
    config = hf.Gemma3Config(text_config=text, vision_config=TOWER | {"patch_size": 4}, mm_tokens_per_image=4, **tokens)
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    words = tokenizer(boi_token="<start>", eoi_token="<end>", image_token="<soft>")
    return model, [hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=SQUARE), words, _template("<start>"), 4)]


def paligemma():
    vision = TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
    config = hf.PaliGemmaConfig(
        vision_config=vision, text_config=TEXT | {"model_type": "gemma"}, image_token_index=3, projection_dim=32
    )
    images = hf.SiglipImageProcessor(size=SQUARE)
    images.image_seq_length = 4
    processor = hf.PaliGemmaProcessor(images, tokenizer(image_token="<image>"))
    return hf.PaliGemmaForConditionalGeneration(config), [processor]


def saved(make, folder):
    """The model as transformers loads it from the folder."""
    torch.manual_seed(0)
    model, processors = make()
    for part in (model, *processors):
        part.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def built(make, folder, **settings):
    """The output folder, and the model. Its checkpoint is in `model`."""
    original = saved(make, folder / "model")
    settings = {"engine": False, "batch_size": 1, "model": {"path": str(folder / "model")}} | settings
    config = Config.model_validate({"model": settings["model"], "kv_cache": True, "axes": settings.get("axes", {})})
    subject = load(locate(Source("huggingface", folder / "model", config, folder)))
    run_subject(folder, subject, recipe="huggingface", kv_cache=True, **settings)
    return folder / "out", original


def picture(height, width):
    return Image.fromarray(np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8))


def chat(text, *pictures):
    content = [{"type": "image", "image": image} for image in pictures]
    return [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]


def inputs_of(processor, *chats):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(list(chats), processor_kwargs={"padding": True}, **options))


def assert_generates(model, original, inputs, tolerance=1e-4, **options):
    """The same tokens as PyTorch, from the same logits."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, **options}
    actual, expected = (one.generate(**inputs, max_new_tokens=6, **options) for one in (model, original))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def through_components(folder):
    """The checkpoint's model, whose calls go through the modules that would be exported."""
    subject = families.subject_in(folder, kv_cache=True)
    calls = {name: functools.partial(invoke, part.module) for name, part in subject.parts.items()}
    with routed(subject, calls), torch.no_grad():
        yield subject.model


def questions():
    """One picture, several, and none."""
    return [("Who?", [picture(20, 45)]), ("Same?", [picture(33, 12), picture(9, 10)]), ("Hello", [])]


def assert_answers(bundle, original, processor, folder):
    """`answer` gives the text of PyTorch's greedy tokens."""
    for text, pictures in questions():
        paths = [folder / f"{index}.png" for index in range(len(pictures))]
        for path, image in zip(paths, pictures, strict=True):
            image.save(path)
        inputs = inputs_of(processor, chat(text, *pictures))
        tokens = original.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected = processor.decode(tokens, skip_special_tokens=True).strip()
        assert bundle.answer(text, image=paths, max_new_tokens=6)["text"] == expected


def qwen_inputs(*rows):
    """As Qwen-VL's processor gives them, which cannot be had without torchvision. A row is a list of pictures."""
    pictures = [image for row in rows for image in row]
    inputs = dict(qwen_images()(images=pictures, return_tensors="pt")) if pictures else {}
    counts = iter(inputs["image_grid_thw"].prod(1) // 4) if pictures else None
    texts = ["".join(f"<start>{'<image>' * next(counts)}<end>" for _ in row) + "Who?" for row in rows]
    inputs |= tokenizer()(texts, padding=True, return_tensors="pt")
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == 3).long()}
