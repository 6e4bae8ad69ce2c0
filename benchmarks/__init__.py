"""`make bench`. The benchmarks start brokers and make files with the helpers in tests/support."""

import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))
