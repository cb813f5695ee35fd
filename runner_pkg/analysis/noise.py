"""How far a mean of a few samples can be off."""

# Student's t for a 95% interval, by degrees of freedom.
STUDENT_T = {
    2: 4.30,
    3: 3.18,
    4: 2.78,
    5: 2.57,
    6: 2.45,
    7: 2.36,
    8: 2.31,
    10: 2.23,
    12: 2.18,
    14: 2.14,
}
