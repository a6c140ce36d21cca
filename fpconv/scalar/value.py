from fpconv.scalar.encode import ExactValue

Value = ExactValue
