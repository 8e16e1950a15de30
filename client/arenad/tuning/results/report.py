"""One HTML page with no script, which loads nothing. It shows a bounded part of a run, and says what it leaves out."""

import dataclasses
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from typing import TextIO
from xml.etree.ElementTree import Element, tostring

from arenad.tuning.records import Configuration, Run, describe
from arenad.tuning.results.effects import find_effects
from arenad.tuning.results.entries import Entry, Measured, by_group, rank
from arenad.tuning.results.markup import Child, tag
from arenad.tuning.results.plots import plot_effect, plot_progress
from arenad.tuning.results.remarks import cautions, check_of
from arenad.tuning.results.text import format_factor, format_time, printable, shorten

_VERSION = 1
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
_MOST_RANKED = 100
_MOST_DEVICES = 200
_MOST_EFFECTS = 30
_MOST_CAUSES = 20
_MOST_EXAMPLES = 3
_LONGEST_NAME = 80
_LONGEST_MESSAGE = 1000
_LONGEST_LOG = 6000
_KINDS = {
    "compile_error": "Did not compile",
    "launch_error": "Could not be launched",
    "wrong_answer": "Gave a wrong answer",
    "timeout": "Timed out",
    "crash": "Crashed",
    "error": "Not judged, through no fault of their own",
}

Ranking = Sequence[tuple[Entry, Measured]]


def write_report(run: Run, entries: Sequence[Entry], file: TextIO) -> None:
    style = tag("style", files(__package__).joinpath("report.css").read_text(encoding="utf-8"))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", name="generator", content=f"arenad report {_VERSION}"),
        tag("link", rel="icon", href="data:,"),  # or a browser asks the server for one
        tag("title", f"{_name(run.name)}: tuning report"),
        style,
    )
    page = tag("html", head, tag("body", tag("main", *_sections(run, entries))), lang="en")
    file.write(f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n")


def _sections(run: Run, entries: Sequence[Entry]) -> Iterator[Child]:
    yield _heading(run, entries)
    if run.stopped:
        yield tag("p.warning", f"The run ended early: {shorten(run.stopped, _LONGEST_MESSAGE)}")
    groups = by_group(entries)
    rankings = {group: ranking for group, members in groups.items() if (ranking := rank(members))}
    if rankings:
        leading = max(rankings, key=lambda group: (any(entry.won for entry in groups[group]), len(groups[group])))
        yield _winner(run, entries, rankings[leading], leading if len(groups) > 1 else "")
        yield _finalists(entries) if len(groups) > 1 else None
        for number, (group, ranking) in enumerate(rankings.items(), 1):
            for section in _comparisons(run, groups[group], ranking):
                if section is not None and len(groups) > 1:
                    section[0].text = f"{section[0].text} on {printable(shorten(group, _LONGEST_MESSAGE))}"
                    section.set("id", f"{section.get('id')}-{number}")
                yield section
    else:
        said = f"None of the {len(entries):,} tried gave a time." if entries else "None was tried."
        yield tag("section.card.none", tag("h2", "No configuration worked"), tag("p", said), id="winner")
    yield _failures(entries, opened=not rankings)
    yield _devices(entries)
    yield tag("footer", "Made by arenad. Every configuration is in results.csv and results.json.")


def _comparisons(run: Run, entries: Sequence[Entry], ranking: Ranking) -> Iterator[Element | None]:
    """Of one group."""
    if entries[-1].number != len(entries):
        entries = [dataclasses.replace(entry, number=number) for number, entry in enumerate(entries, 1)]
    note = "Each dot is a configuration's median time. The line is the best so far."
    yield _section("progress", "Best over time", note, tag("div.card.wide", plot_progress(entries)))
    yield _effects(run, entries, ranking[0][0])
    yield _ranking(run, ranking)


def _heading(run: Run, entries: Sequence[Entry]) -> Element:
    devices = len({entry.trial.origin for entry in entries})
    device = f"{_name(run.device.name)} ({_name(run.device.id)})"
    if devices > 1:
        kinds = len(by_group(entries))
        device = f"{devices} devices" + (f" of {kinds} kinds" if kinds > 1 else f", each {_name(run.device.name)}")
    facts = [
        f"kernel {_name(run.kernel)}",
        device,
        f"{_name(run.strategy)} search, seed {run.seed}",
    ]
    if entries:
        facts.append(f"{entries[-1].trial.timestamp:%Y-%m-%d %H:%M %Z}")
    return tag("header", tag("h1", _name(run.name)), tag("p.note", " · ".join(facts)))


def _winner(run: Run, entries: Sequence[Entry], ranking: Ranking, group: str) -> Element:
    """The `ranking` is that of the winner's group, which is named if there are others."""
    leader, ranked = next((pair for pair in ranking if pair[0].won), ranking[0])
    measured = leader.confirmed if leader.won and leader.confirmed else ranked
    typical = statistics.median(other.median_ms for _, other in ranking)
    failed = sum(entry.trial.status != "ok" for entry in entries)
    remarks = [
        f"Median of {len(measured.samples_ms):,}, with the 95% interval {_interval(measured)}.",
        "Timed again after the search." if leader.confirmed else "Not timed a second time.",
        f"Its answer was {check_of(run, leader.second if leader.confirmed and leader.second else leader.trial)}.",
    ]
    if leader.won and leader.second and (origin := leader.second.origin):
        remarks.append(f"The finalists were timed on {_name(origin)}, {_name(origin.group)}.")
    elif group:
        remarks.append(f"It leads on {_name(group)}. Other kinds of device have their own rankings.")
    if used := leader.trial.resources:
        remarks.append(f"It uses {used.registers} registers and {used.shared_bytes:,} bytes of shared memory.")
    if (last := run.winner or leader.trial).timing and last.timing.conditions and last.timing.conditions.throttled:
        remarks.append(f"The GPU was throttled: {_name(last.timing.conditions.throttled)}.")
    settings = (tag("li", _name(name), " ", tag("b", _name(v))) for name, v in leader.trial.configuration.items())
    space = f"{run.space_size:,}" if run.space_size < 10**12 else "over a trillion"
    figures = {
        f"as fast as the median one{' of its group' * bool(group)}": format_factor(typical, ranked.median_ms),
        f"tried, of {space} combinations": f"{len(entries):,}",
        "failed": f"{failed:,}",
    }
    return tag(
        "section.card",
        tag(
            "div",
            tag("h2", "Winner" if leader.won else "Fastest so far"),
            tag("p.time", format_time(measured.median_ms)),
            tag("ul.settings", *settings),
            tag("p.note", " ".join(remarks)),
            *(tag("p.warning", shorten(caution, _LONGEST_MESSAGE)) for caution in cautions(run)),
        ),
        tag("ul.figures", *(tag("li", tag("b", figure), " ", what) for what, figure in figures.items() if figure)),
        id="winner",
    )


def _effects(run: Run, entries: Sequence[Entry], leader: Entry) -> Element | None:
    if not (effects := find_effects(run, entries, leader)):
        return None
    times = [entry.measured.median_ms for entry in entries if entry.measured]
    fastest, slowest = min(times), max(times)
    cards = (
        tag(
            "figure.card",
            tag("figcaption", tag("b", _name(effect.parameter)), tag("span", format_factor(effect.spread, 1))),
            plot_effect(effect, fastest, slowest),
        )
        for effect in effects[:_MOST_EFFECTS]
    )
    note = (
        "A dot is a value's best time, and a box the middle half of its times. The factor is the slowest value's "
        f"median over the fastest's. {_part(_MOST_EFFECTS, len(effects), 'greatest effects')}"
    )
    return _section("effects", "Effect of each parameter", note, tag("div.cards", *cards))


def _ranking(run: Run, ranking: Ranking) -> Element:
    best, shown = ranking[0][1].median_ms, ranking[:_MOST_RANKED]
    titles = ("#", "time", "over first", "95% interval", "samples", *map(_name, run.parameters), "")
    rows = []
    for place, (entry, measured) in enumerate(shown, 1):
        cells = (
            str(place),
            format_time(measured.median_ms),
            format_factor(measured.median_ms, best),
            _interval(measured),
            f"{len(measured.samples_ms):,}",
            *(_name(entry.trial.configuration[name]) for name in run.parameters),
            "timed again" if entry.comparable else "cut short" if entry.trial.cut_short else "",
        )
        rows.append(cells)
    note = "Those that were timed again come first. " if shown[0][0].comparable else ""
    note += _part(_MOST_RANKED, len(ranking), "fastest")
    return _section("ranking", "Ranking", note, _table(titles, rows))


def _finalists(entries: Sequence[Entry]) -> Element | None:
    finalists = [(entry, entry.second) for entry in entries if entry.second]
    finalists.sort(key=lambda pair: pair[0].confirmed.median_ms if pair[0].confirmed else float("inf"))
    rows = [
        (
            format_time(entry.confirmed.median_ms) if entry.confirmed else _KINDS.get(second.status, second.status),
            _describe(entry.trial.configuration),
            _name(entry.trial.group),
        )
        for entry, second in finalists[:_MOST_RANKED]
    ]
    note = "The fastest of each kind of device, timed again on one device. The winner holds for that one."
    table = _table(("time", "configuration", "found on"), rows)
    return _section("finalists", "Finalists", note, table) if rows else None


def _devices(entries: Sequence[Entry]) -> Element | None:
    counts = Counter(entry.trial.origin for entry in entries if entry.trial.origin)
    rows = [(_name(origin), _name(origin.group), f"{n:,}") for origin, n in counts.most_common(_MOST_DEVICES)]
    note = _part(_MOST_DEVICES, len(counts), "busiest")
    return _section("devices", "Devices", note, _table(("device", "kind", "results"), rows)) if rows else None


def _table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", title) for title in titles)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.card.scrolling", tag("table", head, body), tabindex=0)


def _failures(entries: Sequence[Entry], opened: bool) -> Element | None:
    kinds: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.trial.status != "ok":
            kinds[entry.trial.status].append(entry)
    if not kinds:
        return None
    cards = []
    for status, failed in sorted(kinds.items(), key=lambda kind: -len(kind[1])):
        causes: defaultdict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in failed:
            causes[entry.trial.message, entry.trial.log].append(entry)
        commonest = [_cause(alike) for alike in sorted(causes.values(), key=len, reverse=True)[:_MOST_CAUSES]]
        if opened:
            commonest[0].set("open", "")
        share = tag("span.share", tag("i", style=f"width:{len(failed) / len(entries):.1%}"))
        title = tag("h3", _KINDS.get(status, _name(status)), " ", tag("span.count", f"{len(failed):,}"), share)
        rest = _part(_MOST_CAUSES, len(causes), "commonest messages")
        cards.append(tag("div.card.kind", title, *commonest, tag("p.note", rest) if rest else None))
    return _section("failures", "Failures", "Open a line for its configurations and the compiler's log.", *cards)


def _cause(alike: Sequence[Entry]) -> Element:
    trial = alike[0].trial
    examples = [tag("li", _describe(entry.trial.configuration)) for entry in alike[:_MOST_EXAMPLES]]
    if (more := len(alike) - _MOST_EXAMPLES) > 0:
        examples.append(tag("li", f"and {more:,} more"))
    message = shorten(trial.message.strip(), _LONGEST_MESSAGE) or "No message."
    return tag(
        "details",
        tag("summary", tag("span.count", f"{len(alike):,}"), " ", message),
        tag("ul", *examples),
        tag("pre", shorten(trial.log, _LONGEST_LOG)) if trial.log else None,
    )


def _section(anchor: str, title: str, note: str, *content: Child) -> Element:
    return tag("section", tag("h2", title), tag("p.note", note), *content, id=anchor)


def _interval(measured: Measured) -> str:
    return " to ".join(map(format_time, measured.interval_ms)) if len(measured.samples_ms) > 5 else "unknown"


def _part(most: int, count: int, what: str) -> str:
    return f"These are the {most} {what} of {count:,}." if count > most else ""


def _describe(configuration: Configuration) -> str:
    return shorten(describe(configuration), _LONGEST_MESSAGE)


def _name(value: object) -> str:
    return shorten(str(value), _LONGEST_NAME)
