"""Derivatives of formulas: one table of rules, which compiled code applies to dual numbers."""
