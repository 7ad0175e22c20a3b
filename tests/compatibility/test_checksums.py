"""Nothing in this folder changes unnoticed."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent


def test_every_file_is_as_it_was_written():
    lines = (FOLDER / "SHA256SUMS").read_text().splitlines()
    listed = {name: checksum for checksum, name in map(str.split, lines)}
    files = [*FOLDER.glob("*.py"), *FOLDER.glob("stored/*")]
    found = {file.relative_to(FOLDER).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    assert found == listed, "these files hold the release; undo the change, and mend the package instead"
