from ir_text import after, assert_text, copies, kernels


def test_a_partial_write_happens_in_the_input():
    graph = after(
        "alias",
        """
        input %cache: f32[100]
        input %row: f32[4]
        %new: f32[100] = update(%cache, %row, layout=<[4] * [1] + 8>)
        write %cache = %new
        return""",
    )
    expected = """
        buffer b0: input 400
        buffer b1: input 16
        input %cache: f32[100] in b0
        input %row: f32[4] in b1
        kernel 0 {
          %new: f32[100] in b0 = update(%cache, %row, layout=<[4] * [1] + 8>)
        }
        write %cache = %new
        return"""
    assert_text(graph, expected)


def test_readers_of_the_old_value_run_before_the_write():
    graph = after(
        "alias",
        """
        input %w: f32[4,4]
        %new: f32[4,4] = exp(%w)
        %y: f32[4,4] = matmul(%w, %w)
        write %w = %new
        return %y""",
    )
    assert kernels(graph) == ["contract", "exp"]


def test_a_copy_says_who_needs_the_old_value():
    graph = after(
        "alias",
        """
        input %x: f32[4,4]
        input %row: f32[4]
        %old: f32[4,4] = exp(%x)
        %new: f32[4,4] = update(%old, %row, layout=<[4] * [1] + 0>) at "model.py":3
        %y: f32[4,4] = matmul(%old, %new) at "model.py":7
        return %y""",
    )
    assert copies(graph) == ["contract at model.py:7 still reads the old value"]


def test_a_write_that_reads_other_positions_is_not_made_in_place():
    graph = after(
        "alias",
        """
        input %x: f32[40]
        %reversed: f32[40] = view(%x, layout=<[40] * [-1] + 39>)
        %new: f32[40] = neg(%reversed)
        write %x = %new
        return""",
    )
    assert [why.partition(":")[0] for why in copies(graph)] == ["the write could not be made in place"]


def test_swapped_inputs_go_through_a_temporary():
    graph = after("alias", "input %a: f32[9]\ninput %b: f32[9]\nwrite %a = %b\nwrite %b = %a\nreturn")
    assert "the value lies in an input that is written too" in copies(graph)


def test_equal_outputs_get_memory_of_their_own():
    graph = after("alias", "input %x: f32[3]\n%y: f32[3] = exp(%x)\nreturn %y, %y, %x")
    assert len({value.buffer for value in (*graph.outputs, *graph.inputs)}) == 4


def test_state_is_not_written_before_a_check_that_depends_on_it():
    graph = after(
        "alias",
        """
        input %i: i64[4]
        %new: i64[4] = add(%i, %i)
        %first: i64[1] = view(%new, layout=<[1] * [1] + 1>)
        %ok: bool[1] = le(%first, %first)
        check(%ok, %first, error="IndexError", message="bad")
        write %i = %new
        return""",
    )
    assert kernels(graph) == ["add", "le check", "copy"]
