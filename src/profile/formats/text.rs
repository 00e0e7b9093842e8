//! What the text formats share.

/// Drops a byte-order mark and leading blank space. The result is a suffix of `text`.
pub(super) fn content(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(text)
        .trim_ascii_start()
}

/// Whether `file` is text of several lines, with no line feed between them.
pub(super) fn has_old_mac_line_ends(file: &[u8]) -> bool {
    memchr::memchr2(b'\n', 0, file).is_none() && file.trim_ascii().contains(&b'\r')
}

/// The number of the line that holds byte `position`, from 1.
pub(super) fn line_number(text: &[u8], position: usize) -> usize {
    memchr::memchr_iter(b'\n', &text[..position]).count() + 1
}

/// Parses digits, saturating. `None` if there are none, or anything else.
pub(crate) fn number(digits: &[u8], radix: u32) -> Option<u64> {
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

/// Says that `found` is not what was `expected`, without flooding the terminal.
pub(super) fn unexpected(expected: &str, found: &[u8]) -> anyhow::Error {
    const SHOWN: usize = 40;
    if found.is_empty() {
        return anyhow::anyhow!("the line ends where {expected} should be");
    }
    let shown = found[..found.len().min(SHOWN)].escape_ascii();
    let more = if found.len() > SHOWN { "..." } else { "" };
    anyhow::anyhow!("expected {expected}, found `{shown}{more}`")
}
