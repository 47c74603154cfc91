"""Tiny models that take pictures beside their text, with their processors, saved as the real ones are."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pipeline.config import Config
from pipeline.family.source import Source
from pipeline.recipes.huggingface.recipe import load, locate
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
