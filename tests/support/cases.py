"""Small programs with their expected results, which every target must give. The formulas are plain NumPy."""

import cases_attention
import cases_built_ins
import cases_contractions
import cases_integers
import cases_rows
import cases_state
from case_kit import CONTEXT, Call, Case

__all__ = ["CASES", "CONTEXT", "Call", "Case"]

CASES = [*cases_built_ins.CASES, *cases_rows.CASES, *cases_attention.CASES, *cases_state.CASES]
CASES += [*cases_integers.CASES, *cases_contractions.CASES]
