"""The format of results, the statistic, and the reports that are made from them."""

from dataclasses import replace

import pytest

from benchmarks.measure.results import FASTEST_PEER, Result, Run, Timing, load
from benchmarks.report.chart import draw_chart, rows_of
from benchmarks.report.summary import summary_table
from benchmarks.report.tables import case_tables


def result_of(case, ours, *peers, failure=""):
    timings = [Timing(f"peer {number}", "", "peer", [], rounds) for number, rounds in enumerate(peers)]
    timings.append(Timing("convgrad", "", "convgrad", [FASTEST_PEER], ours, failure))
    return Result("layers", "conv", case, ["conv, 3x3"], timings, {"extra MiB": 2.5, "limit": "peak"})


@pytest.fixture
def run():
    results = [result_of("fast", [1.0], [9.0], [8.0]), result_of("slow", [2.0], [1.0], [3.0])]
    return Run("a processor", 2, "2000-01-01", versions={"numpy": "2"}, results=results)


def first_summary_row(run):
    table = summary_table(run)
    return dict(zip(table.header, table.rows[0], strict=True))


def test_a_saved_run_loads_as_it_was(run, tmp_path):
    run.results.append(result_of("broken", [], [1.0], failure="wrong"))
    run.save(tmp_path / "run.json")
    assert load([tmp_path / "run.json"]) == run


def test_runs_are_merged_only_if_the_machine_is_the_same(run, tmp_path):
    first, second, again = tmp_path / "first.json", tmp_path / "second.json", result_of("slow", [1.0], [1.0])
    run.save(first)
    replace(run, results=[again]).save(second)
    assert load([first, second]).results == [run.results[0], again]
    replace(run, machine="another").save(second)
    with pytest.raises(ValueError, match="differ in machine"):
        load([first, second])


def test_a_speed_up_is_the_median_of_the_rounds_ratios():
    # The ratio of the medians would be 3, and that of the best times 2.
    assert result_of("", [1.0, 2.0, 4.0], [4.0, 6.0, 16.0]).speed_up("convgrad", FASTEST_PEER) == 4


def test_a_contender_counts_with_its_fastest_form():
    forms = [Timing("stock", form, "baseline", [], [seconds]) for form, seconds in (("first", 6.0), ("last", 4.0))]
    result = Result("", "", "", timings=[*forms, Timing("enable", "", "convgrad", ["stock"], [2.0])])
    assert result.speed_up("enable", "stock") == 2


def test_the_table_has_each_ratio_to_the_fastest_peer_and_their_mean(run):
    (table,) = case_tables(run.results, with_means=True)
    column = table.header.index("convgrad vs fastest peer")
    ratios = {row[0]: row[column][:-1] for row in table.rows}
    assert ratios == {"fast": "8.00", "slow": "0.50", "geometric mean": "2.00", "least": "0.50", "most": "8.00"}


def test_the_summary_names_the_worst_case_and_judges_only_a_whole_run(run):
    row = first_summary_row(run)
    assert (row["mean"][:-1], row["worst"][:-1], row["worst case"], row["under 0.9"]) == ("2.00", "0.50", "slow", "50%")
    assert row["verdict"] == "missed: worst"
    assert "verdict" not in first_summary_row(replace(run, is_partial=True))
    assert "verdict" not in summary_table(run).markdown()


def test_a_failed_case_is_counted_and_keeps_the_target_from_being_met(run):
    run.results[1] = result_of("broken", [], [1.0], failure="wrong")
    row = first_summary_row(run)
    assert (row["cases"], row["verdict"]) == ("1/2", "failed")


def test_the_chart_has_training_steps_alone_by_framework_and_gain(run, tmp_path):
    def step(suite, group, case, **seconds):
        ours = [Timing(name, "", "convgrad", ["stock"], [each]) for name, each in seconds.items()]
        return Result(suite, group, case, timings=[Timing("stock", "", "baseline", [], [4.0]), *ours])

    with pytest.raises(SystemExit, match="no chart"):
        draw_chart(run, tmp_path / "chart.png")
    run.results += [step("jax", group, "U-Net", enable=0.5) for group in ("training", "inference")]
    run.results += [step("torch_training", "a step", "small", enable=5.0, backend=4.0)]
    run.results += [step("torch_training", "a step", "large", enable=2.0)]
    assert rows_of(run) == [
        ("PyTorch: large", {"enable": 2.0}),
        ("PyTorch: small", {"enable": 0.8, "backend": 1.0}),
        ("JAX: U-Net", {"enable": 8.0}),
    ]
    draw_chart(run, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
