from hypothesis import strategies as st


@st.composite
def damaged(draw, original):
    """`original` with a few bytes changed, dropped or added, and perhaps cut short."""
    data = bytearray(original)
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=5))
        data[start : start + draw(st.just(len(patch)) | st.integers(0, 8))] = patch
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])
