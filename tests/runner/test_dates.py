"""A date is read as it was meant, or refused with its line."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from pyro_devguide.runner.messages import RunError
from pyro_devguide.runner.schema import ColumnSpec
from tests.support.tables import read

DATES = [date(2024, 3, 1), date(2024, 1, 31), date(2025, 1, 2)]
DAYS = [30, 0, 337]
SPELLINGS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%Y年%m月%d日", "%d/%m/%Y", "%m/%d/%Y"),
    *("%d.%m.%Y", "%d. %m. %Y", "%m-%d-%Y", "%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%d%b%Y"),
    *("%A, %dth of %B %Y", "%m/%d/%y"),
]


def days(folder, cells, **how):
    """What a model receives for a column of dates."""
    text = pd.DataFrame({"t": cells, "y": 0.5}).to_csv(index=False)
    columns = {"t": {"type": "date", **how}}
    return read(folder / "rows.csv", text, lambda t: None, columns=columns).arguments["t"].tolist()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_ordinary_spellings(tmp_path, spelling):
    assert days(tmp_path, [day.strftime(spelling) for day in DATES]) == DAYS


@given(
    moments=st.lists(
        st.datetimes(datetime(1970, 1, 1), datetime(2068, 1, 1)), min_size=1, max_size=4
    ),
    spelling=st.sampled_from([*SPELLINGS, "%d/%m/%y", "%y-%m-%d"]),
    clock=st.sampled_from(["T%H:%M:%S", " %H:%M:%S.000", ", %I:%M:%S %p", " %H:%M:%S%z"]),
    offset=st.sampled_from([0, 330, -240]),
)
def test_a_spelling_is_read_rightly_or_needs_its_format(tmp_path, moments, spelling, clock, offset):
    zones = [timezone(timedelta(minutes=offset * (i % 2) * ("z" in clock))) for i in range(4)]
    moments = [m.replace(microsecond=0, tzinfo=z) for m, z in zip(moments, zones, strict=False)]
    cells = [moment.strftime(spelling + clock) for moment in moments]
    expected = [(moment - min(moments)).total_seconds() for moment in moments]
    assert days(tmp_path, cells, unit="seconds", format=spelling) == expected
    try:
        assert days(tmp_path, cells, unit="seconds") == expected
    except RunError as error:
        assert "is ambiguous" in str(error)


@pytest.mark.parametrize(
    ("cells", "how", "expected"),
    [
        (["2024-01", "2024-03"], {}, [0, 60]),
        (["Jan 2024", "Sept 2024"], {}, [0, 244]),
        ([2023, 2024], {}, [0, 365]),
        (["1500-01-01", "1500-01-02"], {}, [0, 1]),
        (["1/1/2024", "2/2/2024"], {}, [0, 32]),
        (["2024-01-01", "13/01/2024", "2 Jan 2024"], {}, [0, 12, 1]),
        (["2024-01-01 24:00", "2024-01-02 12:00 AM", "2024-01-02 12:00 pm"], {}, [0, 0, 0.5]),
        (["2024-01-01T00:00Z", "2024-01-01 03:00:00+01:00"], {"unit": "hour"}, [0, 2]),
        (["2020-01-01", "2024-01-01"], {"unit": "years"}, [0, 4]),
        (["2024-01-01", "2024-01-15"], {"origin": "2024-01-08", "unit": "weeks"}, [-1, 1]),
        (["01022024", "03022024"], {"format": "%d%m%Y"}, [0, 2]),
    ],
)
def test_counts(tmp_path, cells, how, expected):
    assert days(tmp_path, cells, **how) == expected


@pytest.mark.parametrize(
    ("cells", "how", "expected"),
    [
        (["01/01/2024", "01/02/2024"], {}, 'line 3.*"%d/%m/%Y" for 2024-02-01 or "%m/%d/%Y" for'),
        (["13.01.2024", "01/02/2024"], {}, "line 3.*is ambiguous"),
        (["31/01/24"], {}, '"%y/%m/%d" for 2031-01-24'),
        (["13/01/2024", "01/13/2024"], {}, "line 3.*another order than '13/01/2024'"),
        (["2024-01-01", "2023-02-29"], {}, "line 3.*is not a date"),
        (["2024-01-01", "today"], {}, "line 3.*is not a date"),
        (["2024-01-01", "2024"], {}, "line 3.*lacks a day or a month"),
        (["2024-01-01", "NA"], {}, "line 3.*a value is missing"),
        ([45000, 45001], {}, "line 2.*is a number"),
        ([2024.5], {}, "line 2.*is a number"),
        (["2024-01-01 10:00Z", "2024-01-01 10:00"], {}, "line 3.*has no time zone"),
        (["2024-01-01 10:00Z"], {"origin": "2024-01-01"}, "time zone to both"),
        (["2024-01-01 10:00 CST"], {}, "line 2.*has a time that cannot be read"),
        (["2024-01-01 25:00"], {}, "line 2.*has a time that cannot be read"),
        (["01/02/2024", "2024-02-02"], {"format": "%d/%m/%Y"}, "line 3.*does not fit the format"),
    ],
)
def test_doubtful_dates_are_refused(tmp_path, cells, how, expected):
    with pytest.raises(RunError, match=expected):
        days(tmp_path, cells, **how)


def test_a_century_is_chosen_aloud(tmp_path, capsys):
    days(tmp_path, ["31-Jan-55"])
    assert "'31-Jan-55' is 2055-01-31" in capsys.readouterr().err


STORED = pd.DataFrame({"t": pd.to_datetime(DATES)})
WRITERS = {
    "rows.xlsx": STORED.to_excel,
    "rows.parquet": STORED.to_parquet,
    "days.parquet": pd.DataFrame({"t": DATES}).to_parquet,
    "zoned.parquet": STORED["t"].dt.tz_localize("Asia/Tokyo").to_frame().to_parquet,
    "rows.npz": lambda path: np.savez(path, t=np.array(DATES, "M8[D]")),
}


@pytest.mark.parametrize("form", [None, "%d/%m/%Y"])
@pytest.mark.parametrize("name", WRITERS)
def test_stored_dates_need_no_format(tmp_path, name, form):
    WRITERS[name](tmp_path / name)
    columns = {"t": {"type": "date", "format": form}}
    data = read(tmp_path / name, None, lambda t: None, columns=columns)
    assert data.arguments["t"].tolist() == DAYS
    with pytest.raises(RunError, match="give it `type: date`"):
        read(tmp_path / name, None, lambda t: None)


def test_a_column_that_a_spreadsheet_half_converted_is_refused(tmp_path):
    pd.DataFrame({"t": [datetime(2024, 12, 1), "13/01/2024"]}).to_excel(tmp_path / "rows.xlsx")
    with pytest.raises(RunError, match=r"row 3.*may have been swapped"):
        read(tmp_path / "rows.xlsx", None, lambda t: None, columns={"t": {"type": "date"}})


def test_columns_share_the_earliest_date_of_the_rows_that_are_fitted(tmp_path):
    text = "start,end\n2020-01-01,\n2024-01-03,2024-01-10\n2024-01-01,2024-01-05\n"
    spec = {"missing": "drop", "values": {"change": "4 Jan 2024"}}
    columns = {name: {"type": "date"} for name in ("start", "end", "change")}
    data = read(tmp_path / "rows.csv", text, lambda start, end, change: 0, columns=columns, **spec)
    found = {name: np.asarray(value).tolist() for name, value in data.arguments.items()}
    assert found == {"start": [2, 0], "end": [9, 4], "change": 3}
    assert data.codings["end"] == {"origin": "2024-01-01T00:00:00", "unit": "days"}


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({"unit": "days"}, "need `type: date`"),
        ({"type": "date", "format": "DD/MM/YYYY"}, "codes of strptime"),
        ({"type": "date", "format": "%d/%d"}, "codes of strptime"),
        ({"type": "date", "origin": "01/02/2024"}, "a date such as 2024-01-31"),
    ],
)
def test_bad_keys_are_refused(how, expected):
    with pytest.raises(ValidationError, match=expected):
        ColumnSpec.model_validate(how)
