from allm.utils.terminal import create_table, escape_text, print_table


def test_redirected_table_is_neither_padded_nor_wrapped(capsys):
    long_text = " ".join(["word"] * 400)
    table = create_table("File", "Confidence")
    table.add_row("a.wav", "low")
    table.add_row("long.wav", long_text)
    print_table(table, [escape_text("A note.")])
    assert capsys.readouterr().out.splitlines() == [
        "File       Confidence",
        "─" * 21,
        "a.wav      low",
        f"long.wav   {long_text}",
        "",
        "A note.",
    ]
