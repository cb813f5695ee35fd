from runner_pkg.analysis.traces.text import align_columns


def test_columns_line_up_in_a_terminal_and_names_stay_text():
    rows = [('[bold]a[/]', '1'), ('模型', '200')]
    assert align_columns(rows, '<>') == ['[bold]a[/]    1', '模型        200']
