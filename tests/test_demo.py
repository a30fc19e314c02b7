"""The demo's table is plain text, fit for a log file."""

import demo

from fastai_distmetrics.all import LogRows, PeakMem


def test_it_prints_a_header_and_its_rows_and_no_piece_of_a_bar(capsys):
    learn = demo.make_learner()
    learn.fit(1, cbs=[PeakMem(), LogRows(demo.print_row)])
    out = capsys.readouterr().out
    header, row = map(str.split, out.splitlines())
    assert out.isascii() and dict(zip(header, row, strict=True))["valid_loss"] == f"{learn.final_record[1]:.6f}"
