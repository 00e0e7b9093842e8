//! Helpers for the parsers of the text formats.

/// Drops a byte-order mark and leading white space. The result is a suffix of `text`.
pub(super) fn content(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(text)
        .trim_ascii_start()
}

/// Whether `file` is text whose lines end in a carriage return alone.
pub(super) fn has_old_mac_line_ends(file: &[u8]) -> bool {
    memchr::memchr2(b'\n', 0, file).is_none() && file.trim_ascii().contains(&b'\r')
}

/// Returns the number of the line that holds byte `position`, counting from 1.
pub(super) fn line_number(text: &[u8], position: usize) -> usize {
    memchr::memchr_iter(b'\n', &text[..position]).count() + 1
}

/// Parses an unsigned number, which saturates if it is too large. Returns `None` if `digits` is
/// empty or holds anything but digits.
pub(super) fn number(digits: &[u8], radix: u32) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    digits.iter().try_fold(0u64, |value, &digit| {
        let digit = char::from(digit).to_digit(radix)?;
        Some(
            value
                .saturating_mul(radix.into())
                .saturating_add(digit.into()),
        )
    })
}

/// Makes the error for a word that is not what was `expected`. An empty `found` means the end of
/// the line, and a long one is cut short.
pub(super) fn unexpected(expected: &str, found: &[u8]) -> anyhow::Error {
    const SHOWN: usize = 40;
    if found.is_empty() {
        return anyhow::anyhow!("the line ends where {expected} should be");
    }
    let shown = found[..found.len().min(SHOWN)].escape_ascii();
    let more = if found.len() > SHOWN { "..." } else { "" };
    anyhow::anyhow!("expected {expected}, found `{shown}{more}`")
}
