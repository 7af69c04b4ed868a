"""Report files, prompt files, and the helpers for other people's test suites."""

import json
import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from faults import FAULTS, faulty_graph
from helpers import copy_of, run_python, save_checkpoint, tiny_tokenizer
from markdown_it import MarkdownIt
from tokenizers.processors import TemplateProcessing
from tuned import TEMPLATES, lora, small, with_tokens

import exportkit
from exportkit import InputError
from exportkit.contract.report import Divergence, Quality, Report, ScenarioResult, StepErrors
from exportkit.loading.chat import encode
from exportkit.parity.prompts import read_prompts
from exportkit.parity.render.junit import junit
from exportkit.parity.render.markdown import markdown
from exportkit.parity.render.page import page
from exportkit.parity.render.terminal import show_report
from exportkit.testing import assert_parity

NASTY = "<script>x</script> | [red]a[/red] *b* `c` [d](http://e) \x1b[2J\n# f"


@pytest.fixture
def report():
    steps = [StepErrors("step 0 (prefill)", {"present.0.key": 1e-7, "present.1.key": 0.5, "logits": math.inf})]
    wrong = Divergence("step 0 (prefill)", "present.1.key", 1, 0.5, 2.0)
    scenarios = [
        ScenarioResult("decode", "failed", NASTY, steps, wrong, replay=NASTY),
        ScenarioResult("reorder", "passed"),
        ScenarioResult("sliding-window", "not run", "too far"),
    ]
    return Report(NASTY, NASTY, 1e-3, 1e-4, scenarios, [Quality(NASTY, 5, 0.1, 0.8, 3)])


def test_json_is_strict_and_keeps_the_text(report):
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (data["passed"], data["prompts"][0]["text"], data["scenarios"][0]["error"]) == (False, NASTY, "inf")


def test_junit_has_a_case_for_each_scenario(report):
    suite = ElementTree.fromstring(junit(report))[0]
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert "layer 1, present.1.key" in suite.find("testcase/failure").get("message")


def test_markdown_renders_names_as_plain_text(report):
    html = MarkdownIt("commonmark").enable("table").render(markdown(report))
    assert not any(tag in html for tag in ("<script", "<em>", "<a ", "<h1", "\x1b"))
    assert html.count("<td>") == 3 * 4 + 5


def test_the_page_is_self_contained_and_maps_the_error(report):
    html = page(report)
    assert not any(text in html for text in ("<script", "src=", "href=", "\x1b"))
    assert '<td class="b0" title="present.0.key' in html
    assert '<td class="b5" title="present.1.key' in html


def test_the_terminal_obeys_nothing_in_a_name(report, capsys):
    show_report(report)
    shown = capsys.readouterr().out
    assert "[red]a[/red]" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \r\n\r\n"])
@pytest.mark.parametrize("lines", [["Café au lait", "{braces} too"], ['{"prompt": "Café au lait"}', '"{braces} too"']])
def test_prompt_files_read_the_same_however_they_were_saved(encoding, newline, lines, tmp_path):
    (tmp_path / "prompts").write_bytes(newline.join(["", *lines]).encode(encoding))
    assert read_prompts(tmp_path / "prompts") == ("Café au lait", "{braces} too")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("prompt", ["a", "Hi", "你好", "一二三", "Привет", "$$$ %%%", "😀"])
def test_short_prompts_in_any_script(encoding, prompt, tmp_path):
    (tmp_path / "prompts").write_bytes(prompt.encode(encoding))
    assert read_prompts(tmp_path / "prompts") == (prompt,)


@pytest.mark.parametrize("text", ["Hello\nworld", "Hello\nworld\n", "Hello", "Hello!"])
def test_one_nul_anywhere_never_makes_utf_8_read_as_utf_16(text, tmp_path):
    for place in range(len(text) + 1):
        (tmp_path / "prompts").write_bytes(f"{text[:place]}\0{text[place:]}".encode())
        with pytest.raises(InputError, match="NUL" if place > 1 else "NUL|neither UTF-8"):
            read_prompts(tmp_path / "prompts")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["你好\n", "一二三\n四五六\n", "Привет мир\n", "A 你好\n"])
def test_utf_16_without_a_mark_is_read_rightly_or_refused(encoding, text, tmp_path):
    (tmp_path / "prompts").write_bytes(text.encode(encoding))
    try:
        found = read_prompts(tmp_path / "prompts")
    except InputError as error:
        assert "as UTF-8" in str(error)
        assert not text[0].isascii()
    else:
        assert found == tuple(text.splitlines())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n", "no prompts"),
        (b'{"text": "a"}\n{"other": 1}', "line 2"),
        (b"a\ncaf\xe9", "line 2, is neither UTF-8"),
        (b'{"text": "a"}\n{"text": "cut \\ud83d"}', "line 2, holds .* which is no character"),
        (b'{"messages": [{"role": "user", "content": "\\ud83d"}]}', "line 1, holds .* which is no character"),
        (b'{"text": "a"}\n["b", "c"]', "no list around them"),
    ],
)
def test_a_bad_prompt_file_names_the_line(content, message, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "prompts.txt")


QUESTION, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


def test_chats_are_read_among_texts(tmp_path):
    chats = [{"messages": [QUESTION]}, {"messages": [QUESTION, REPLY], "tools": [{"name": "f"}]}]
    (tmp_path / "prompts").write_text("\n".join(map(json.dumps, [chats[0] | {"id": 7}, "plain", chats[1]])))
    assert read_prompts(tmp_path / "prompts") == (chats[0], "plain", chats[1])
    for messages in ([], "Hi", ["Hi"], [{"content": "Hi"}]):
        (tmp_path / "prompts").write_text(json.dumps({"messages": messages}))
        with pytest.raises(InputError, match=r'line 1, must be .*"messages"'):
            read_prompts(tmp_path / "prompts")


def test_a_chat_goes_through_its_template_and_gets_one_bos():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.chat_template = {name: "{{ bos_token }}" + template for name, template in TEMPLATES.items()}
    expected = {
        "<s>Hi": "Hi",
        "<s>[Hi]>": {"messages": [QUESTION]},
        "<s>[Hi][Yo]": {"messages": [QUESTION, REPLY]},
        "<s>1 tools [Hi]>": {"messages": [QUESTION], "tools": [{"name": "f"}]},
    }
    assert [tokenizer.decode(encode(tokenizer, prompt).ids[0]) for prompt in expected.values()] == list(expected)
    for template, message in ((None, "has no chat template"), ("{{ raise_exception('no') }}", "template fails")):
        tokenizer.chat_template = template
        with pytest.raises(InputError, match=message):
            encode(tokenizer, {"messages": [QUESTION]})


def test_prompts_use_the_tokenizer_that_the_folder_ships(folder, tmp_path):
    (tokenizer := with_tokens(130)).chat_template = "shipped " + TEMPLATES["default"]
    tokenizer.save_pretrained(copy := copy_of(folder, tmp_path))
    report = exportkit.check(copy, prompts=[{"messages": [QUESTION]}], scenarios="prompt-1")
    assert (report.passed, report.prompts[0].text) == (True, "shipped [Hi]>")
    with pytest.raises(InputError, match="has token 129, and the embedding table has only 128 rows"):
        exportkit.check(copy, prompts=["<new129>"])


def test_assert_parity(folder, checkpoint, tmp_path):
    assert assert_parity(folder, scenarios="empty-past").passed
    with pytest.raises(AssertionError, match=r"layer 1, present\.1\.key"):
        assert_parity(faulty_graph(folder, FAULTS["a stale cache"][0], tmp_path), checkpoint, scenarios="empty-past")


@pytest.mark.slow
def test_the_plugin_gives_one_test_for_each_scenario(folder, checkpoint, tmp_path):
    graph = faulty_graph(folder, FAULTS["the mask ignored"][0], tmp_path)
    options = [f"--parity={graph}", f"--parity-model={checkpoint}", "--parity-skip=*-padded", "--parity-skip=right-*"]
    done = run_python("-m", "pytest", *options, cwd=tmp_path)
    assert "3 failed, 8 passed, 3 skipped" in done.stdout
    assert "::left-pad-row0" in done.stdout


@pytest.mark.slow
def test_the_plugin_takes_an_adapter(tmp_path, out):
    base = save_checkpoint(small(), tmp_path / "base")
    (adapted := lora(small())).save_pretrained(tmp_path / "adapter")
    exportkit.export(adapted, out, check=False)
    options = [f"--parity={out}", f"--parity-model={base}", f"--parity-adapter={tmp_path / 'adapter'}"]
    assert "14 passed" in run_python("-m", "pytest", *options, cwd=tmp_path).stdout


def test_the_plugin_costs_other_projects_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test_it():\n"
        "    ours = sorted(name for name in sys.modules if name.startswith(('exportkit', 'torch')))\n"
        "    assert ours == ['exportkit', 'exportkit.errors', 'exportkit.pytest_plugin']\n"
    )
    assert subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path).returncode == 0
