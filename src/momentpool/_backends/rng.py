"""A counter-based random number generator: a hash of the seed and of each output's index.

It uses only arithmetic operators, so the same code runs on torch tensors, CPU vectors and Triton blocks.
"""

from .module_binding import DType, Operand, Operands

UNIFORM_BITS = 24  # the precision of a float32
UNIFORM_STEP = 2.0**-UNIFORM_BITS
UINT32_MASK = 0xFFFFFFFF

# The multipliers are odd and below 2**31, so that a product with a 32-bit word fits in torch's int64.
COUNTER_MULTIPLIER = 0x61C88647
HASH_MULTIPLIER_1 = 0x21F0AAAD
HASH_MULTIPLIER_2 = 0x735A2D97
SEQUENCE_MULTIPLIER = 0x6C289A23  # its successive pairs and triples are uniform in the unit square and cube


def _hash_round(word: Operand, multiplier: Operand) -> Operand:
    return ((word ^ (word >> 16)) * multiplier) & UINT32_MASK


def _mix_halves(low: Operand, high: Operand) -> Operands:
    """Apply two Feistel rounds, which are a bijection."""
    high = high ^ _hash_round(_hash_round(low ^ COUNTER_MULTIPLIER, HASH_MULTIPLIER_1), HASH_MULTIPLIER_2)
    low = low ^ _hash_round(_hash_round(high ^ SEQUENCE_MULTIPLIER, HASH_MULTIPLIER_1), HASH_MULTIPLIER_2)
    return low, high


def derive_keys(low: Operand, high: Operand) -> Operands:
    """Return two keys from a seed's 32-bit halves. Both depend on every bit, and no two seeds give the same pair."""
    low, high = _mix_halves(low, high)
    return _mix_halves(low, high)


def generate_uniforms(counter: Operand, keys: Operands, dtype: DType) -> Operands:
    """Return four uniform samples in [0, 1): one for each of up to three axes, then one to compare with the strength.

    `counter` is the output's row-major index times `COUNTER_MULTIPLIER`, modulo 2**32.
    """
    first_word = hash_counter(counter, keys)
    second_word = advance_word(first_word)
    third_word = advance_word(second_word)
    strength_word = derive_strength_word(first_word)
    return (
        word_to_uniform(first_word, dtype),
        word_to_uniform(second_word, dtype),
        word_to_uniform(third_word, dtype),
        word_to_uniform(strength_word, dtype),
    )


def hash_counter(counter: Operand, keys: Operands) -> Operand:
    """The second key enters between the rounds. With one key, all seeds would give shifted copies of a sequence."""
    first_key, second_key = keys
    word = _hash_round((counter + first_key) & UINT32_MASK, HASH_MULTIPLIER_1)
    return _hash_round(word ^ second_key, HASH_MULTIPLIER_2)


def advance_word(word: Operand) -> Operand:
    return (word * SEQUENCE_MULTIPLIER) & UINT32_MASK


def derive_strength_word(first_word: Operand) -> Operand:
    return _hash_round(first_word, HASH_MULTIPLIER_1)


def word_to_uniform(word: Operand, dtype: DType) -> Operand:
    return (word >> (32 - UNIFORM_BITS)).to(dtype) * UNIFORM_STEP
