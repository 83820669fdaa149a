"""Continuous batching, chat templates and the batch tool, against transformers."""

import json
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.one_major
pytest.importorskip("tokenizers")

import generate  # noqa: E402
from checkpoint import Checkpoint, ModelError  # noqa: E402
from text.chat import Chat  # noqa: E402
from text.engine import Engine, Limits, Request  # noqa: E402
from text.families import rename  # noqa: E402
from text.steps import AHEAD  # noqa: E402

from benchmarks.decoding.models import RandomModel  # noqa: E402

LENGTHS = [(1, 9), (40, 3), (16, 17), (33, 1), (2, 20), (70, 12), (5, 5), (1, 1), (15, 2), (9, 30)]


def requests(**sampling):
    prompts = (np.random.default_rng(n).integers(0, 100, n).tolist() for n, _ in LENGTHS)
    pairs = enumerate(zip(prompts, LENGTHS, strict=True))
    return [Request(prompt, limit, **sampling, seed=i) for i, (prompt, (_, limit)) in pairs]


def answer(folder, asked, on_gpu, ends=(), **limits):
    engine = Engine(
        Checkpoint(str(folder), rename=rename), asked, on_gpu, "float32", Limits(**limits)
    )
    finished = [each for step in engine.run(ends) for each in step if each.finish]
    assert sorted(map(id, finished)) == sorted(map(id, asked))
    return asked


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"batch": 3, "chunk": 16},
        {"cache_tokens": 96, "chunk": 7},
        {"cache_tokens": 96},
        {"batch": 1},
    ],
    ids=str,
)
def test_every_request_gets_its_greedy_answer(torch, on_gpu, chat_model, limits):
    (folder, judge, _), ends = chat_model, range(90, 100)
    asked = answer(folder, requests(), on_gpu, ends, **limits)
    assert {each.finish for each in asked} == {"stop", "length"}
    for each in asked:
        with torch.no_grad():
            logits = judge(torch.tensor([each.prompt + each.tokens])).logits[0]
        *wanted, following = logits[len(each.prompt) - 1 :].argmax(-1).tolist()
        assert each.tokens == wanted and not {*wanted} & {*ends}
        assert following in ends if each.finish == "stop" else len(wanted) == each.limit


def test_draws_follow_the_seed_whatever_the_batch(on_gpu, chat_model):
    def draws(asked, **limits):
        return [each.tokens for each in answer(chat_model[0], asked, on_gpu, **limits)]

    together = draws(requests(temperature=1.0))
    assert together == draws(requests(temperature=1.0), batch=2, chunk=20) != draws(requests())
    assert draws(requests(temperature=1.0, top_k=1)) == draws(requests())
    one, other = draws([Request([1], 20, 1.0, seed=seed) for seed in (1, 2)])
    assert one != other


def test_requests_that_cannot_run_leave_the_others_alone(on_gpu, chat_model):
    asked = [
        Request(*each) for each in [([1] * 2048, 1), ([], 1), ([100], 1), ([1] * 30, 9), ([1], 3)]
    ]
    answer(chat_model[0], asked, on_gpu, cache_tokens=32)
    causes = ["has 2048 tokens", "no tokens", "past the model's 100", "needs 39 tokens of cache"]
    assert all(cause in each.error for cause, each in zip(causes, asked, strict=False))
    assert (asked[-1].finish, len(asked[-1].tokens)) == ("length", 3)


def test_the_host_runs_ahead_but_hands_over_the_first_token_at_once(driver):
    driver.skip_compiling()
    real = generate.ck.DeviceArray.numpy
    generate.ck.DeviceArray.numpy = lambda *a, **k: 0 * real(*a, **k)
    source = RandomModel("135M")
    source.config |= {"num_hidden_layers": 1, "vocab_size": 64}
    steps = Engine(source, [Request([1, 2, 3], 12)], True).run()
    assert not next(steps) and next(steps) and not driver.log("replay")
    rest, replays = [*steps], driver.log("replay")
    assert len(rest) == len(replays) == 11
    for index, replay in enumerate(replays):
        assert driver.ordered(replay, driver.log("download")[index + 1])
        soon = replays[index + AHEAD].index if index + AHEAD < len(replays) else 0
        waits = [each for each in driver.log("synchronize") if each.index < soon]
        assert not any(driver.ordered(replay, each) for each in waits)


TURN = "{{ bos_token }} {{ m.role }} {{ m.content }} "
TEMPLATES = {
    "list": [
        {"name": "tool_use", "template": "is"},
        {"name": "default", "template": "of {{ messages[0].content }}"},
    ],
    "time": "word{{ strftime_now('%Y')[:2] }} {{ messages[0].content }}",
    "generation": "{% for m in messages %}{% generation %}"
    + TURN
    + "{% endgeneration %}{% endfor %}",
    "break": "{% for m in messages * 3 %}"
    + TURN
    + "{% if loop.index == 2 %}{% break %}{% endif %}{% endfor %}",
    "json": "{{ ('of <s> ' + messages[0].content + ' is') | tojson }} {{ 'is' if tools is none }}",
}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("on_gpu", [False])
def test_chat_templates(chat_model):
    (folder, *_), prompt = chat_model, "The capital of France is"
    (folder / "chat_template.jinja").unlink()
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=cut)
    for template in TEMPLATES.values():
        edit(folder / "tokenizer_config.json", chat_template=template)
        theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
        wanted = theirs.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )
        assert Chat(Checkpoint(str(folder))).encode(prompt) == wanted["input_ids"]
    assert Chat(Checkpoint(str(folder)), raw=True).encode(prompt) == theirs(prompt)["input_ids"]
    edit(folder / "tokenizer_config.json", chat_template=TEMPLATES["list"][:1])
    with pytest.raises(ModelError, match="none named default"):
        Chat(Checkpoint(str(folder)))
    edit(folder / "tokenizer_config.json", chat_template="{{ raise_exception('no users') }}")
    with pytest.raises(ValueError, match="failed: no users"):
        Chat(Checkpoint(str(folder))).encode(prompt)


def test_smollm2s_template(smollm2):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smollm2.folder)
    for prompt in ("Hi", "Où est 東京? {{ 1 + 1 }}"):
        wanted = theirs.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )
        assert Chat(smollm2).encode(prompt) == wanted["input_ids"]


@pytest.fixture
def tool(chat_model, on_gpu, tmp_path, monkeypatch):
    """Run the command on a file of these bytes, and return its records by line."""
    monkeypatch.setattr(generate.ck, "is_available", lambda: on_gpu)

    def run(name, content, *more):
        (given := tmp_path / name).write_bytes(content)
        options = ["--model", chat_model[0], "--dtype", "float32", "--tokens", 4, *more]
        options += ["--input", given, "--output", tmp_path / "out.jsonl"]
        monkeypatch.setattr(sys, "argv", ["generate.py", *map(str, options)])
        generate.main()
        written = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        return sorted(written, key=lambda record: record["line"])

    return run


def test_a_file_with_bad_lines(tool, chat_model):
    _, judge, tokenizer = chat_model
    turns = [{"role": "user", "content": "France"}, {"role": "assistant", "content": "is"}]
    lines = {
        b'{"prompt": "France", "id": "first", "metadata": [1], "max_tokens": 2}': None,
        b'{"prompt": "France"': "it is not JSON",
        b"[1]": "it must be an object",
        b'{"Prompt": "France"}': "it has the key 'Prompt'",
        b'{"id": 7}': "it must have either",
        b'{"prompt": "of", "top_p": 2}': "top_p is 2",
        b'{"prompt": "of", "temperature": NaN}': "temperature is nan",
        b'{"messages": ["of"]}': "messages is",
        b'"caf\xe9"': "it is not UTF-8",
        b'"\\ud800"': "it has half of a surrogate",
        json.dumps("of " * 3000).encode(): "the prompt has 3003 tokens",
        json.dumps({"messages": turns}).encode(): None,
    }
    records = tool("prompts.jsonl", b"\n".join(lines), "--temperature", 0)
    for number, (record, cause) in enumerate(zip(records, lines.values(), strict=True), 1):
        assert record["error"].startswith(f"line {number}: {cause}") if cause else "text" in record
    assert (records[0]["id"], records[0]["metadata"], records[4]["id"]) == ("first", [1], 7)
    for record, asked, count in [(records[0], turns[:1], 2), (records[-1], turns, 4)]:
        given = tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, return_tensors="pt"
        )
        wanted = judge.generate(**given, max_new_tokens=count, do_sample=False)[0, -count:]
        assert record["text"] == tokenizer.decode(wanted, skip_special_tokens=True)
        assert record["prompt_tokens"] == given["input_ids"].numel()
        assert (record["completion_tokens"], record["finish_reason"]) == (count, "length")


def test_files_as_users_save_them(tool):
    def answers(*given):
        return [each.get("text") or each["error"] for each in tool(*given, "--temperature", 1)]

    clean = answers("a.txt", b"The capital\nof France\nof France\n")
    assert len({*clean}) == 3
    assert answers("a.TXT", b"\xef\xbb\xbfThe capital\r\n\r\n \r\nof France\r\nof France") == clean
    assert (
        answers("a.JSONL", b'\xef\xbb\xbf"The capital"\r\n\r\n"of France"\r{"prompt": "of France"}')
        == clean
    )
    table = b'{"prompt": "The capital", "messages": null, "max_tokens": 4.0, "seed": null}'
    assert answers("a.jsonl", table) == clean[:1]
    assert all("not UTF-8" in each for each in answers("a.txt", "of\nFrance".encode("utf-16")))
    with pytest.raises(ValueError, match="has no prompts"):
        answers("a.txt", b"\n")
    with pytest.raises(SystemExit):
        answers("out.jsonl", b'"France"')


def test_the_demo_with_its_own_model(example, smollm2):
    assert "Paris" in example("generate.py")


def test_the_demo(example, on_gpu, chat_model, tmp_path):
    (folder, judge, tokenizer), prompt = chat_model, "The capital of France is"
    turn = [{"role": "user", "content": prompt}]
    given = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    wanted = judge.generate(**given, max_new_tokens=10, do_sample=False)[0, -10:]
    options = ("--model", folder, "--temperature", 0, "--dtype", "float32", "--tokens", 10)
    printed = example("generate.py", prompt, *options)
    assert f"> {prompt}\n{tokenizer.decode(wanted)}\n" in printed
    assert ("No usable GPU" in printed) != on_gpu
    complaint = example("generate.py", "--model", tmp_path, fails=True)
    assert "config.json" in complaint and "Traceback" not in complaint
