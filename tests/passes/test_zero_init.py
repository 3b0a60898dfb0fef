from ir_text import after, assert_text, ops

PIECES = """
    input %a: f32[2]
    input %b: f32[2]
    input %whole: f32[4]
    %none: f32[4] = absent()
    %first: f32[4] = update(%none, %a, layout=<[2] * [1] + 0>)
    %second: f32[4] = update(%none, %b, layout=<[2] * [1] + {offset}>)
    %sum: f32[4] = add(%first, %{other})
    return %sum"""


def test_an_absent_gradient_that_is_read_becomes_zeros():
    graph = after(
        "zero-init",
        """
        input %g: f32[3]
        %none: f32[2] = absent()
        %all: f32[5] = concat(%none, %g, axis=0)
        return %all""",
    )
    expected = """
        input %g: f32[3]
        %none: f32[2] = zero_init()
        %all: f32[5] = concat(%none, %g, axis=0)
        return %all"""
    assert_text(graph, expected)


def test_pieces_that_cover_a_gradient_need_no_zeros():
    assert ops(after("zero-init", PIECES.format(offset=2, other="second"))) == ["empty", "update", "update"]


def test_pieces_that_overlap_share_one_zero_init():
    graph = after("zero-init", PIECES.format(offset=1, other="second"))
    assert ops(graph) == ["zero_init", "update", "view", "add", "update"]


def test_a_piece_is_added_onto_a_whole_gradient():
    assert ops(after("zero-init", PIECES.format(offset=2, other="whole"))) == ["view", "add", "update"]


def test_a_scatter_accumulates_into_a_whole_gradient():
    graph = after(
        "zero-init",
        """
        input %whole: f32[4]
        input %index: i64[3]
        input %g: f32[3]
        %none: f32[4] = absent()
        %part: f32[4] = scatter(%none, %index, %g, layout=<[4] * [1] + 0>, axis=0, accumulate=true)
        %sum: f32[4] = add(%part, %whole)
        return %sum""",
    )
    assert ops(graph) == ["scatter"]
