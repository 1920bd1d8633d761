"""CSV export of the refusal log."""

import csv
import io
import re
from functools import lru_cache

from django.http import HttpResponse
from django.utils.http import content_disposition_header

from ra_django.events.reports import LogQuery

MAX_EXPORT_ROWS = 100_000

_NUMERIC_COLUMNS = ("count", "status", "observed", "retry_after")
_TEXT_COLUMNS = ("rule", "rate", "method", "endpoint", "client", "address", "username")
_COLUMNS = ("at", *_NUMERIC_COLUMNS, *_TEXT_COLUMNS)
# A cell can also begin after a semicolon, in a spreadsheet whose locale splits on semicolons.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")


@lru_cache(maxsize=4096)
def _escape_formulas(cell: str) -> str:
    """Insert an apostrophe wherever a spreadsheet would start to evaluate a formula."""
    return _FORMULA_START.sub(r"\1'", cell)


def export_refusals_as_csv(query: LogQuery) -> HttpResponse:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_COLUMNS)
    filename = "throttled.csv"
    records = query.get_newest_rows().values(*_COLUMNS)[: MAX_EXPORT_ROWS + 1]
    for index, record in enumerate(records.iterator()):
        if index == MAX_EXPORT_ROWS:
            filename = f"throttled-newest-{MAX_EXPORT_ROWS}.csv"
            break
        cells: dict[str, object] = dict(record)
        cells["at"] = record["at"].isoformat(timespec="seconds")
        cells["client"] = record["client"] or "others (folded)"
        for column in _TEXT_COLUMNS:
            cells[column] = _escape_formulas(str(cells[column]))
        writer.writerow(cells.values())
    return HttpResponse(
        output.getvalue().encode("utf-8-sig"),  # Excel needs the byte order mark to read UTF-8
        content_type="text/csv; charset=utf-8",
        headers={
            "Content-Disposition": content_disposition_header(as_attachment=True, filename=filename)
        },
    )
