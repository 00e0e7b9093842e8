//! The names that compilers and rewrites give to the parts of a function.

/// Comes before the number of a further fragment.
pub(crate) const FRAGMENT_MARK: &str = ".cold.";
/// How an old body that can still run is named.
pub(crate) const OLD_BODY_SUFFIX: &[u8] = b".org.0";

pub(super) fn names_a_split_part(name: &[u8]) -> bool {
    let digits = name
        .iter()
        .rev()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    let stem = &name[..name.len() - digits];
    let stem = stem.strip_suffix(b".").unwrap_or(stem);
    [&b".cold"[..], b".warm", b".__part", b".eh"]
        .iter()
        .any(|suffix| stem.ends_with(suffix))
}

/// Whether `name` is one that a rewrite gives to a further fragment, such as `f.cold.0`.
pub(crate) fn is_fragment(name: &[u8]) -> bool {
    let digits = name.iter().rev().take_while(|it| it.is_ascii_digit());
    let stem = &name[..name.len() - digits.count()];
    stem.ends_with(FRAGMENT_MARK.as_bytes()) || name.ends_with(b".warm")
}
