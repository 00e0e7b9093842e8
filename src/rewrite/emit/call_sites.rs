//! Carries the call-site table of an LSDA (a function's exception table) over to a fragment.
//!
//! A call site is a range of code with the landing pad and action for exceptions that leave it. New
//! code is a sequence of [`FragmentSpan`]s from anywhere in the function, so each range is cut to the spans
//! that it overlaps, and neighbours with the same handler are joined again. Code that no range
//! covered stays uncovered, which C++ runtimes take as a reason to terminate.

use super::FragmentSpan;
use crate::binary::CallSite;

/// Appends to `new` the call sites of a fragment of `size` bytes. `old` are the function's, by
/// input address. The new starts are emitted offsets in the fragment, and landing pads stay input
/// addresses.
pub(super) fn translate_call_sites(
    old: &[CallSite],
    spans: &[FragmentSpan],
    size: u32,
    new: &mut Vec<CallSite>,
) {
    let first = new.len();
    for (index, span) in spans.iter().enumerate() {
        let span_end = spans.get(index + 1).map_or(size, |next| next.offset);
        // Code that was not copied throws as the instruction that it stands for would.
        let input_end = span.input + u64::from(span.copied.max(1));
        let overlapping =
            &old[old.partition_point(|site| site.start + u64::from(site.length) <= span.input)..];
        for site in overlapping.iter().take_while(|site| site.start < input_end) {
            let start = span.offset + site.start.saturating_sub(span.input) as u32;
            let site_end = site.start + u64::from(site.length);
            let end = if site_end >= input_end {
                span_end
            } else {
                span.offset + (site_end - span.input) as u32
            };
            match new[first..].last_mut() {
                Some(last)
                    if (
                        last.start + u64::from(last.length),
                        last.landing_pad,
                        last.action,
                    ) == (start.into(), site.landing_pad, site.action) =>
                {
                    last.length += end - start;
                }
                _ if end > start => new.push(CallSite {
                    start: start.into(),
                    length: end - start,
                    ..*site
                }),
                _ => {}
            }
        }
    }
}
