"""The pages of a blend, a sweep and a fit as Chromium lays them out, on a desktop and on a phone."""

import html
import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

import tokenblend
from support import Project, jsonl, sweep_steps, texts

pytestmark = pytest.mark.slow

NAMES = [f"common-crawl_CC-MAIN-2024-{n:02}_quality=high_kind=actual_language=eng_Latn" for n in range(25)]
MARKUP = "<img src=x>"
ARABIC = "العربية"
QUIZ = "What is the seventh stone that the quiet river carries under the copper lantern in winter?"
WIDTHS = (1280, 400)
STAGES = [f"{phase}_on_high_quality_web_text" for phase in ("warmup", "main", "long", "mid", "anneal", "final")]
# The report runs no script, so a page around it does the measuring.
MEASURE = """
const results = [...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, top = title =>
    [...page.querySelectorAll("h2")].find(one => one.textContent == title)?.getBoundingClientRect().top;
  const result = {first_table: top("The mix") ?? top("Stages") ?? top("Sources") ?? top("The two mixes"),
    text: page.body.innerText, numbers: 0, split: [], links: [...page.links].map(link => link.href),
    first_warning_end: page.querySelector(".warnings p")?.getBoundingClientRect().bottom,
    injected: page.querySelectorAll("img").length};
  page.querySelectorAll("details").forEach(one => one.open = true);
  // Where the words lie, in texts that have Arabic.
  result.words = [];
  for (const one of page.querySelectorAll(".warnings p, pre span")) {
    const texts = page.createTreeWalker(one, NodeFilter.SHOW_TEXT), words = {};
    while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/[\\p{L}\\d]+/gu)) {
      const range = page.createRange();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      words[word[0]] ??= range.getBoundingClientRect().left;
    }
    if (/\\p{Script=Arabic}/u.test(one.textContent)) result.words.push(words);
  }
  for (const cell of page.querySelectorAll("td:not(.text), dd, .whole")) {
    const texts = page.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
      const range = page.createRange();
      range.selectNodeContents(texts.currentNode);
      const boxes = [...range.getClientRects()], edge = cell.getBoundingClientRect().right + 1;
      result.numbers++;
      if (boxes.some(box => box.top != boxes[0].top || box.right > edge)) result.split.push(cell.textContent);
    }
  }
  const scrolling = [page.documentElement, ...page.querySelectorAll("section, .scroll")];
  return {...result, too_wide: scrolling.filter(one => one.scrollWidth > one.clientWidth + 1).length};
});
document.body.textContent = JSON.stringify(results);
"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory, tokenizers):
    project = Project(tmp_path_factory.mktemp("report"), tokenizers)
    sources = []
    for number, name in enumerate(NAMES):
        rows = [{"text": text, "score": n % 4} for n, text in enumerate([*texts(40, name[-45:-40]), QUIZ, "twice"])]
        path = project.write(f"{name}.jsonl", jsonl(rows) + b'{"text": <b>oops\n')
        sources.append({"name": name, "path": path, "weight": 1 + number})
    project.run(
        *sources,
        stages=[{"name": "main", "target_tokens": "12B"}, {"name": "anneal", "target_tokens": "1B"}],
        max_epochs=10**9,  # for the widest numbers
        where="score < 3",
        max_bad_fraction=0.1,
        decontaminate=[{"path": project.write("quiz.jsonl", [QUIZ])}],
    )
    project.run(*sources, target_tokens=40_000, max_bad_fraction=0.1, outputs=["llmc", "hf"], output_dir="exported")
    run_groups(project)
    files = {name: f"{name}/report.html" for name in ("exported", "groups", "six")}
    return measured(project, files | {"stage": "out/stages/main/report.html", "stages": "out/report.html"}, WIDTHS)


def run_groups(project):
    def source(name, rows, weight=1, **keys):
        return {"name": name, "path": project.write(f"{name}.jsonl", rows), "weight": weight, **keys}

    def of_ten_tokens(tag, count):
        return [f"{n} {tag}" + " word" * 7 for n in range(count)]

    pairs = [{"q": "Why " * 400 + f"{n}?\nسؤال Python قصير", "a": "جواب Python طويل"} for n in range(3)]
    code = [source("python", of_ten_tokens("python", 70)), source("rust", of_ten_tokens("rust", 5))]
    web = [
        source("holey", of_ten_tokens("one", 54) + [""] * 46),
        source("holier", of_ten_tokens("two", 40) + [""] * 60),
        source(ARABIC, [*of_ten_tokens("three", 100), QUIZ]),
        source("chat", pairs, prompt_field="q", response_field="a"),
    ]
    groups = [{"name": "code", "weight": 1, "sources": code}, {"name": "web", "weight": 1, "sources": web}]
    keys = {
        "max_epochs": 100,
        "outputs": {"hf": {"seq_length": 512}},
        "decontaminate": [{"path": project.write("q.jsonl", [QUIZ])}],
    }
    project.run(*groups, target_tokens=4000, output_dir="groups", **keys)
    project.run(*groups, stages=[{"name": name, "target_tokens": 1000} for name in STAGES], output_dir="six", **keys)


@pytest.fixture(scope="module")
def experiment(tmp_path_factory, tokenizers):
    project = Project(tmp_path_factory.mktemp("experiment"), tokenizers)
    counts = {NAMES[0]: 300, "code": 300, ARABIC: 300, MARKUP: 20}
    sources = [
        {"name": name, "path": project.write(f"{number}.jsonl", texts(count, f"s{number}")), "weight": 4 - number}
        for number, (name, count) in enumerate(counts.items())
    ]
    blend = project.blend(*sources, target_tokens=8000, max_epochs=4, validation={"documents": 3})
    sweep_steps(blend, weights=project.write("mine.csv", f"run,{','.join(counts)}\nno-code,5,0,4,1\n".encode()))
    variants = sweep_steps(blend, 16).variants
    for verdict, effect in (("change", 1), ("keep", 0)):
        rows = [f"run,valid/{NAMES[0]},{MARKUP}"]
        for number, variant in enumerate(variants):
            gain = effect * variant.weights["code"] ** 0.5
            rows.append(f"{variant.name},{3 + number * 7 % 5 / 100 + gain / 9},{2 + number * 5 % 7 / 100 - gain}")
        losses = project.write("losses.csv", "\n".join(rows).encode())
        tokenblend.fit(project.out / "sweep/weights.csv", losses, output=project.root / f"{verdict}.yaml")
    return measured(project, {"sweep": "out/sweep/report.html", "change": "change.html", "keep": "keep.html"}, WIDTHS)


def measured(project, files, widths):
    views = [(page, width) for page in files for width in widths]
    frames = "".join(f'<iframe src="{files[page]}" width={width} height=800></iframe>' for page, width in views)
    harness = project.write("measure.html", f"<body>{frames}<script>onload = () => {{{MEASURE}}}</script>".encode())
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.fail("This test needs Chromium.")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --hide-scrollbars --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={project.root / 'profile'}", f"file://{harness}"]
    dumped = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    return dict(zip(views, json.loads(html.unescape(re.search(r"(?s)<body>(.*)</body>", dumped)[1])), strict=True))


def test_no_number_is_split_and_nothing_scrolls_sideways(pages):
    for view, page in pages.items():
        assert (page["split"], page["too_wide"]) == ([], 0) and page["numbers"] > 50, view


def test_the_first_screen_has_the_budget_and_grouped_warnings_and_reaches_the_mix(pages):
    for (name, width), page in pages.items():  # a phone's is full once it has the worst warning, whole
        assert page["first_table" if width == 1280 else "first_warning_end"] < 780, (name, width)
    text = pages["stage", 1280]["text"]
    assert "Budget, tokens\n12.0B" in text and text.count("24 more like it") == 2


def test_it_says_what_was_left_out_and_why(pages):
    text = pages["stage", 1280]["text"]
    assert f"{NAMES[3]}.jsonl, line 43\tnot valid JSON" in text
    assert "where: score < 3\tall\t250\t23.26%" in text and "quiz\t25\t" in text
    assert "Repeats a text of" in text
    assert "Weight\tIn llmc\tIn hf" in pages["exported", 1280]["text"]
    assert "anneal\t1,000,000,000" in pages["stages", 1280]["text"]


def test_every_link_leads_to_a_file(pages):
    for (name, _), page in pages.items():
        paths = [unquote(link.removeprefix("file://")) for link in page["links"]]
        assert all(map(os.path.isfile, paths)), name
        side_files = {"bad_records.jsonl", "contamination.jsonl"} if name == "stage" else set()
        assert {"config.yaml", "manifest.json", *side_files} <= set(map(os.path.basename, paths))


@pytest.mark.parametrize("width", WIDTHS)
def test_groups_have_subtotals_and_their_worst_epochs(pages, width):
    text = " ".join(pages["groups", width]["text"].split())
    assert re.search(r"code 50.00% \S+ 2,000 750 750 up to 20.00 python 25.00% \S+ 1,000 700 700 1.43 rust", text)
    assert "All 100.00% 100.00% 4,000 " in text


@pytest.mark.parametrize("width", WIDTHS)
def test_the_worst_warning_leads_and_no_large_loss_is_folded_away(pages, width):
    for name, epochs in (("groups", "20.00"), ("six", "30.00")):
        worst, *others = filter(None, pages[name, width]["text"].partition("Warnings\n")[2].split("\n"))
        assert "rust has" in worst and f"{epochs} epochs" in worst
        assert "holier dropped 60% of its 100 records: 60 empty. Check its fields and roles." in others
        assert any("holey dropped 46%" in line for line in others)


@pytest.mark.parametrize("width", WIDTHS)
def test_six_stages_are_named_whole_and_linked(pages, width):
    page = pages["six", width]
    for name in STAGES:
        assert name in page["text"] and any(link.endswith(f"/stages/{name}/report.html") for link in page["links"])
    assert re.search(r"All\s+100.00%", page["text"])


@pytest.mark.parametrize("width", WIDTHS)
def test_right_to_left_text_keeps_its_order_and_moves_nothing_beside_it(pages, width):
    warning, prompt, answer, *_ = pages["groups", width]["words"]
    assert warning[ARABIC] < warning["1"] < warning["document"]
    assert prompt["سؤال"] > prompt["Python"] > prompt["قصير"]
    assert answer["جواب"] > answer["Python"] > answer["طويل"]


def test_an_experiments_pages_fit_and_show_names_as_text(experiment):
    for view, page in experiment.items():
        assert (page["split"], page["too_wide"], page["injected"]) == ([], 0, 0) and page["numbers"] > 30, view
        assert MARKUP in page["text"] and page["first_table"] < 780, view


@pytest.mark.parametrize("width", WIDTHS)
def test_a_sweeps_page_compares_its_variants_with_the_baseline_and_leads_to_them(experiment, width):
    page = experiment["sweep", width]
    assert "At the baseline\n3" in page["text"] and re.search(r"no-code\s+code -30.0, العربية \+20.0", page["text"])
    assert re.search(r"so it repeats: 3\.\d\d epochs", page["text"]), "the worst warning is not folded away"
    assert len(page["links"]) == 2 + 16 + 4
    assert all(os.path.isfile(unquote(link.removeprefix("file://"))) for link in page["links"])


@pytest.mark.parametrize("width", WIDTHS)
def test_a_fits_page_leads_with_its_verdict(experiment, width):
    change, keep = (experiment[verdict, width]["text"] for verdict in ("change", "keep"))
    assert change.startswith("Change the weights") and "95% interval" in change[:200]
    assert keep.startswith("Keep the baseline") and re.search(
        r"tokenblend sweep \S+ --variants \d+ --around \S+keep.yaml", keep
    )
