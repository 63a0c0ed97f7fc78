"""What a job with images can count on, whichever model takes them."""

import json
import shutil
from itertools import count
from queue import SimpleQueue
from types import SimpleNamespace

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.models.vision_models import FEATURE_TOKEN_ID
from engine import Engine, ModelError, RequestError
from engine.config import EngineConfig
from engine.core import progress
from engine.core.messages import PromptImage
from engine.images.decoding import decode_image
from engine.model.vision.feature_cache import FeatureCache
from engine.model.vision.tower import VisionTower
from engine.options import parse_options
from engine.prompts import Continuation, Turns, parse_chat
from engine.results import Delta
from engine.token_counter import TokenCounter
from fleet.weights import folder_weights, revision_of
from tests.engine.arrival import arriving_together
from tests.engine.model.vision.seeing import SCORED, Checkpoint, file_of, message, noise
from tests.models import handed_back

CONTEXT_TOKENS = 160
EXIF_ORIENTATION = 0x0112


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It has the config.json of the released Qwen2.5-VL, without a `text_config`."""
    folder = tmp_path_factory.mktemp("qwen")
    saved = Checkpoint(folder, "qwen2_5_vl")
    config = json.loads((folder / "config.json").read_text())
    flat = config.pop("text_config") | config
    rope = flat.pop("rope_parameters")
    flat |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (folder / "config.json").write_text(json.dumps(flat))
    return saved


@pytest.fixture(scope="module")
def tower_runs():
    """An entry for each time that any tower has run."""
    runs = []
    encode = VisionTower.encode

    def counted(tower, inputs):
        runs.append(None)
        return encode(tower, inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VisionTower, "encode", counted)
        yield runs


@pytest.fixture(scope="module")
def engine(checkpoint, tower_runs):
    settings = {"step_tokens": 24, "max_model_len": CONTEXT_TOKENS, "kv_cache_bytes": 16 * 8192, "speculate": True}
    with Engine(checkpoint.folder, in_process=True, device="cpu", **settings) as started:
        yield started


def ask(engine, *parts, **options):
    return engine.submit([message(*parts)], **SCORED | options).result()


def last_event(engine, prompt):
    events = SimpleQueue()
    engine.start(prompt, parse_options(SCORED), events.put)
    return next(event for event in iter(events.get, None) if not isinstance(event, Delta))


def test_the_tower_runs_once_for_an_image_across_choices_chunks_preemption_and_jobs(engine, checkpoint, tower_runs):
    image = noise(48, 48, seed=10)
    tower_runs.clear()
    prompts = [(image, "One"), ("Two", image), ("Twice:", image, image)]
    options = SCORED | {"n": 3, "temperature": 1, "seed": 1, "max_tokens": 50}
    options["logit_bias"] = {FEATURE_TOKEN_ID: -100}  # transformers would take that token for a part of an image.
    with arriving_together(engine):
        handles = [engine.submit([message(*parts)], **options) for parts in prompts]
    for parts, handle in zip(prompts, handles, strict=True):
        checkpoint.check(handle.result(), *parts, is_greedy=False)
    assert engine.load.preemptions
    assert len(tower_runs) == 1


def test_each_layer_of_the_tower_shows_that_a_long_step_has_not_hung(engine, monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(10**12).__next__))
    loads = []
    handle_report = engine._handle_report
    monkeypatch.setattr(engine, "_handle_report", lambda report: (loads.append(report.load), handle_report(report)))
    ask(engine, noise(16, 16, seed=21))
    first, second = [load for load in loads if load.step_progress]
    assert (first.steps, first.step_progress + 1) == (second.steps, second.step_progress)


def test_equal_images_share_a_cached_prefix_and_different_ones_never_do(engine, checkpoint):
    before = "A text that fills one block."
    image = noise(48, 48, seed=11)
    other = image.copy()
    other.putpixel((47, 47), (0, 0, 0))
    first = ask(engine, before, image, "What is this, exactly?")
    again = ask(engine, before, image, "Who made it?")
    different = ask(engine, before, other, "What is this, exactly?")
    start = first.prompt_token_ids.index(FEATURE_TOKEN_ID)
    as_text = engine.submit(first.prompt_token_ids, **SCORED).result()
    assert again.usage.cached_tokens == (start + 36) // 16 * 16
    assert different.usage.cached_tokens == as_text.usage.cached_tokens == start // 16 * 16 > 0
    checkpoint.check(again, before, image, "Who made it?")
    checkpoint.check(different, before, other, "What is this, exactly?")


def test_turns_encode_each_image_once(engine, checkpoint, tower_runs):
    first, second = noise(32, 16, seed=12), noise(16, 32, seed=13)
    chat = parse_chat([message(first, "One?"), message("And", second)])
    tower_runs.clear()
    result = last_event(engine, Turns((), tuple(each["content"] for each in chat.messages), chat.images))
    answer = result.messages[1]["content"]
    checkpoint.check(result, messages=[("user", (first, "One?")), ("assistant", (answer,)), ("user", ("And", second))])
    assert len(tower_runs) == 2


def test_a_session_goes_on_with_the_images_of_its_history(engine, checkpoint):
    first, second = noise(32, 16, seed=14), noise(16, 32, seed=15)
    opening = parse_chat([message(first, "One?")])
    history = last_event(engine, Continuation("seeing", (), opening)).prompt_token_ids
    history += tuple(checkpoint.processor.tokenizer.encode(" Yes", add_special_tokens=False))
    step = Continuation(
        "seeing", history, parse_chat([message(second)]), None, None, tuple(opening.images), opening.images
    )
    checkpoint.check(
        last_event(engine, step), messages=[("user", (first, "One?")), ("assistant", ("Yes",)), ("user", (second,))]
    )
    engine.release("seeing")


def test_a_history_in_which_a_grid_of_image_tokens_is_torn_apart_is_refused(engine):
    opening = parse_chat([message(noise(32, 16, seed=14), "One?")])
    history = list(engine.submit([message(noise(32, 16, seed=14), "One?")], **SCORED).result().prompt_token_ids)
    history.remove(FEATURE_TOKEN_ID)
    step = Continuation("torn", (*history, FEATURE_TOKEN_ID), "Hi", None, None, tuple(opening.images), opening.images)
    with pytest.raises(RequestError, match="where there is no image"):
        last_event(engine, step)


def test_a_job_that_was_handed_back_goes_on_at_the_right_positions(engine, checkpoint):
    image = noise(56, 24, seed=16)
    whole = ask(engine, image, "Go on")
    resumed = handed_back(engine, [message(image, "Go on")], SCORED | {"logprobs": False}, whole.token_ids[:3])
    assert resumed.token_ids == whole.token_ids


def test_beams_equal_those_of_transformers(engine, checkpoint):
    image = noise(56, 24, seed=17)
    result = engine.submit([message(image)], num_beams=3, max_tokens=5).result()
    expected = checkpoint.model.generate(**checkpoint.inputs(("user", (image,))), num_beams=3, max_new_tokens=5)
    assert list(result.token_ids) == expected[0, result.usage.prompt_tokens :].tolist()


@pytest.mark.parametrize("typed", [("<|image_pad|>",), ("<|image_", "pad|>"), ("<|vision_start|>",)])
def test_an_image_token_that_is_typed_stays_text(engine, typed):
    image = noise(16, 16)
    plain = ask(engine, image, "x" * len("".join(typed)))
    result = ask(engine, image, *typed)
    assert result.usage.prompt_tokens == plain.usage.prompt_tokens
    assert "".join(typed) + "assistant:" in result.rendered_prompt


def test_an_image_token_in_an_answer_stays_text_and_one_that_is_parsed_is_refused(engine):
    messages = [message(noise(16, 16)), {"role": "assistant", "content": "<|image_pad|>"}, message("Again")]
    assert engine.submit(messages, **SCORED).result().prompt_token_ids.count(FEATURE_TOKEN_ID) == 4
    with pytest.raises(RequestError, match="where there is no image"):
        engine.submit(messages, parse_special_tokens=True)


def test_truncation_cuts_the_text_and_never_an_image(engine, checkpoint):
    image = noise(48, 48, seed=18)
    result = ask(engine, "Short.", image, "<" + "long " * 80 + ">", truncate_prompt=True)
    short, _, cut = result.seen_prompt[0]["content"]
    assert result.usage.prompt_tokens == CONTEXT_TOKENS - SCORED["max_tokens"]
    assert (short["text"], cut["text"][0], cut["text"][-1]) == ("Short.", "<", ">")
    assert result.truncated_tokens == 402 - len(cut["text"])
    checkpoint.check(result, "Short.", image, cut["text"])
    with pytest.raises(RequestError, match="without cutting an image"):
        ask(engine, image, "Hi", truncate_prompt_tokens=30)
    with pytest.raises(RequestError, match="images take at least 180 tokens") as refusal:
        ask(engine, *[image] * 7)
    assert refusal.value.code == "context_length_exceeded"


def test_a_dry_run_counts_and_renders_what_the_engine_runs(engine, checkpoint):
    messages = [message("Look", noise(56, 24))]
    result = engine.submit(messages, **SCORED).result()
    described = TokenCounter(EngineConfig(checkpoint.folder)).describe(parse_chat(messages), parse_options({}))
    assert (described.prompt_tokens, described.rendered_prompt) == (result.usage.prompt_tokens, result.rendered_prompt)
    assert result.rendered_prompt == checkpoint.processor.tokenizer.decode(result.prompt_token_ids)


def test_the_model_sees_an_upright_rgb_image(engine, checkpoint):
    image = noise(40, 16, seed=19)
    exif = PIL.Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    grey = image.convert("L")
    transparent = image.copy()
    transparent.putalpha(0)
    for data, seen in [
        (file_of(image.rotate(90, expand=True), exif=exif), image),
        (file_of(image.convert("CMYK"), "TIFF"), image),
        (file_of(transparent), PIL.Image.new("RGB", image.size, "white")),
        (file_of(grey), grey.convert("RGB")),
        (file_of(grey.convert("I").point(lambda value: value * 257).convert("I;16")), grey.convert("RGB")),
    ]:
        checkpoint.check(ask(engine, data), seen)


def test_an_image_that_cannot_be_used_fails_only_its_job_and_before_any_step(engine):
    good = noise(16, 16)
    steps = engine.load.steps
    for bad, code in [
        (file_of(noise(64, 64))[:400], "invalid_image"),
        (file_of(PIL.Image.new("1", (8001, 8000))), "image_too_large"),
        (file_of(noise(402, 2)), "invalid_image"),
    ]:
        with pytest.raises(RequestError) as refusal:
            ask(engine, good, bad)
        assert refusal.value.code == code
    assert engine.load.steps == steps
    assert ask(engine, good).status == "succeeded"


def test_an_image_on_which_the_processor_fails_in_a_step_fails_its_jobs_and_no_others(engine, checkpoint, monkeypatch):
    bad, good = noise(32, 32, seed=22), noise(32, 32, seed=23)

    def decode_unless_bad(data):
        if data == file_of(bad):
            raise MemoryError
        return decode_image(data)

    with monkeypatch.context() as patch:
        patch.setattr("engine.text.image_processor.decode_image", decode_unless_bad)
        handles = [
            engine.submit([message(good, bad, "What are these two?")], **SCORED, n=2),
            engine.submit([message(good, "What is this?")], **SCORED),
            engine.submit([message(bad)], num_beams=2, max_tokens=3),
        ]
        failed, other, beams = [handle.result() for handle in handles]
    checkpoint.check(other, good, "What is this?")
    assert failed.error.message.startswith("image 2 cannot be given to the model")
    assert "MemoryError" in failed.error.message
    # This job may find blocks in the prefix cache that were computed without the image.
    again = ask(engine, good, bad, "What are these two?")
    for result in (failed, beams, again):
        assert (result.status, result.error.code) == ("failed", "internal_error")
        assert not any(choice.token_ids for choice in result.choices)


def test_a_template_that_leaves_an_image_out_fails_the_job(checkpoint):
    template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    counter = TokenCounter(EngineConfig(checkpoint.folder, chat_template=template))
    with pytest.raises(RequestError, match="writes 0 of the 1 images"):
        counter.tokens(parse_chat([message(noise(16, 16), "Hi")]), parse_options({}))


def test_a_model_without_a_tower_refuses_an_image_by_name(tiny):
    with pytest.raises(RequestError, match="takes no images, because it has no vision tower") as refusal:
        TokenCounter(EngineConfig(tiny)).tokens(parse_chat([message(noise(16, 16))]), parse_options({}))
    assert refusal.value.code == "images_unsupported"


def test_a_checkpoint_whose_tower_lacks_weights_still_serves_text(checkpoint, tmp_path):
    shutil.copytree(checkpoint.folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: weight for name, weight in weights.items() if "merger" not in name}, tmp_path / "model.safetensors"
    )
    with Engine(str(tmp_path), in_process=True, device="cpu") as text_only:
        assert "serves only text, because it has no weights that fit" in text_only.info.warnings[0]
        checkpoint.check_text([5, 6], text_only.submit([5, 6], **SCORED).result().choices[0])
        with pytest.raises(RequestError, match=r"takes no images, because it has no weights that fit .*merger"):
            ask(text_only, noise(16, 16))


def test_the_operator_can_override_the_image_processors_settings(checkpoint, tiny):
    def start(folder, **settings):
        return Engine(folder, in_process=True, device="cpu", hf_overrides={"image_processor": settings})

    image = noise(64, 64, seed=20)
    with start(checkpoint.folder, size={"shortest_edge": 64, "longest_edge": 256}) as small:
        checkpoint.check(ask(small, image), image.resize((16, 16), PIL.Image.Resampling.BICUBIC))
    with pytest.raises(ModelError, match=r"--hf-overrides does not suit .*sise"):
        start(checkpoint.folder, sise=3)
    with pytest.raises(ModelError, match="no key 'image_processor'"):
        start(tiny, do_resize=False)


def test_other_settings_for_images_are_other_weights_under_the_revision_that_stored_runs_have(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint.folder, tmp_path / "model")
    before = folder_weights(str(folder), tmp_path)
    (folder / "preprocessor_config.json").write_text('{"max_pixels": 256}')
    after = folder_weights(str(folder), tmp_path)
    assert after != before
    assert revision_of(after) == revision_of(before)


def test_a_step_that_cannot_hold_one_of_gemmas_images_is_named(tmp_path):
    folder = Checkpoint(tmp_path, "gemma3").folder
    gemma = Engine(folder, in_process=True, device="cpu", step_tokens=15)
    with gemma, pytest.raises(RequestError, match="--step-tokens"):
        ask(gemma, noise(16, 16))


def test_the_feature_cache_forgets_the_least_recently_used_but_none_that_a_pass_needs():
    encoded = []

    def encode(inputs):
        encoded.append(inputs["name"].decode())
        return torch.zeros(1, 1, 1)

    cache = FeatureCache(lambda data: {"name": data}, encode, capacity_bytes=8)
    for names in ("ab", "a", "c", "a", "b", "defg", "g", "f", "d"):
        assert cache.get(PromptImage(name, name.encode(), ((0, 1),)) for name in names).keys() == set(names)
    assert "".join(encoded) == "abcbdefgd"


def test_an_image_has_no_features_if_another_shard_could_not_prepare_it_or_they_do_not_fit():
    faults_of_other_shard = iter(["it has no memory", None, None])
    shards = SimpleNamespace(first_fault=lambda own: own or next(faults_of_other_shard))
    cache = FeatureCache(lambda data: {}, lambda inputs: torch.zeros(1, 1, 1), shard_group=shards)
    images = [PromptImage(name, b"", ((0, tokens),)) for name, tokens in [("a", 1), ("b", 1), ("c", 2)]]
    assert cache.get(images).keys() == cache.get(images).keys() == {"b"}
    assert cache.faults["a"] == "it has no memory"
    assert "gives 1 features for it, but the model's processor writes 2" in cache.faults["c"]
