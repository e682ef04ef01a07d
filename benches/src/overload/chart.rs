//! Draws docs/overload.svg: the goodput of each protection through a slowdown.

use std::fmt::Write;

use super::{Workload, load::Second};

/// `possible` is the requests a second that the slowed service can answer.
pub fn draw(runs: &[(&str, &[Second])], workload: Workload, possible: f64) -> String {
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {}" font-family="sans-serif" font-size="13" fill="#333">
<rect width="100%" height="100%" fill="#fff"/>
<text x="20" y="28" font-size="16">Answers within the deadline each second, while the database is ten times slower (shaded)</text>
"##,
        55 + runs.len().div_ceil(2) * 210
    );
    let y = |count: f64| 170.0 - count * 0.7;
    for (at, (name, seconds)) in runs.iter().enumerate() {
        let step = 380.0 / seconds.len() as f64;
        let (from, width) = (workload.warm_up as f64 * step, workload.seconds as f64 * step);
        let slow = &seconds[workload.warm_up..][..workload.seconds];
        let mean = slow.iter().map(|it| it.good).sum::<f64>() / slow.len() as f64;
        let points: String =
            seconds.iter().map(|it| format!("V{:.0}h{step:.2}", y(it.good))).collect();
        let colour = if at == 0 { "#4878a8" } else { "#e4572e" };
        let (left, top) = (55 + at % 2 * 440, 50 + at / 2 * 210);
        _ = writeln!(
            svg,
            r##"<g transform="translate({left} {top})">
<text y="14" font-weight="bold">{name}: <tspan fill="{colour}">{mean:.0} a second</tspan></text>
<rect x="{from:.0}" y="24" width="{width:.0}" height="146" fill="#eee"/>
<path d="M0 170{points}V170Z" fill="{colour}" fill-opacity=".75"/>
<path d="M{from:.0} {0:.0}h{width:.0}" stroke="#333" stroke-dasharray="4 3"/>
<text x="{1:.0}" y="{0:.0}" dy="-14" text-anchor="middle">capacity: {possible:.0}</text>"##,
            y(possible),
            from + width / 2.0,
        );
        for count in [0.0, 100.0, 200.0] {
            _ = writeln!(
                svg,
                r#"<text x="-6" y="{:.0}" dy="4" text-anchor="end">{count}</text>"#,
                y(count)
            );
        }
        for second in (0..seconds.len()).step_by(10) {
            let x = second as f64 * step;
            _ = writeln!(svg, r#"<text x="{x:.0}" y="187" text-anchor="middle">{second} s</text>"#);
        }
        svg += "</g>\n";
    }
    svg + "</svg>\n"
}
