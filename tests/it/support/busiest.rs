//! Finds the busiest period in a record of admissions.

use std::time::{Duration, Instant};

/// The most admissions that certainly fell within one `period`. Each is given as when it was asked
/// for and when it was answered, so a stall cannot make a limiter seem to be over.
pub fn max_count_within(period: Duration, spans: Vec<(Instant, Instant)>) -> u32 {
    // A period holds a span if it ends after `answered`, and no later than `asked + period`.
    let mut edges = Vec::new();
    for (asked, answered) in spans.into_iter().filter(|span| span.1 < span.0 + period) {
        edges.extend([(answered, 1), (asked + period, -1)]);
    }
    edges.sort_unstable();
    let (mut held, mut most) = (0_u32, 0);
    for (_, change) in edges {
        held = held.saturating_add_signed(change);
        most = most.max(held);
    }
    most
}
