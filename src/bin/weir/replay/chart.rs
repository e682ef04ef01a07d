//! Admitted and refused requests over time. The picture holds numbers and dates, and no text from
//! the log.

use std::{
    fmt::{self, Write},
    time::Duration,
};

use crate::text::{self, Count};

const SECOND: u64 = 1_000_000;
const DAY: u64 = 86_400;
const MAX_BARS: u64 = 180;
const SERIES: [(&str, &str); 2] = [("admitted", "#4878a8"), ("refused", "#e4572e")];
/// The plot's left, top, width and height.
const PLOT: [f64; 4] = [80.0, 56.0, 840.0, 280.0];

/// Round spans in seconds, each a multiple of the one before.
fn spans() -> impl Iterator<Item = u64> {
    let days = (0..40).map(|power| DAY << power);
    [1, 5, 10, 30, 60, 300, 600, 1_800, 3_600, 10_800, 21_600, 43_200].into_iter().chain(days)
}

/// A bounded number of bars, which widen as the log goes on.
#[derive(Default)]
pub(super) struct Timeline {
    /// In seconds, like `width`, of which it is a multiple.
    start: u64,
    width: u64,
    bars: Vec<[u64; 2]>,
}

impl Timeline {
    /// Times must not fall.
    pub(super) fn add(&mut self, time: u64, refused: bool) {
        let second = time / SECOND;
        if self.bars.is_empty() {
            (self.start, self.width) = (second, 1);
        }
        while second - self.start >= self.width * MAX_BARS {
            self.widen();
        }
        self.bar(second)[usize::from(refused)] += 1;
    }

    fn bar(&mut self, second: u64) -> &mut [u64; 2] {
        let at = ((second - self.start) / self.width) as usize;
        self.bars.resize(self.bars.len().max(at + 1), [0; 2]);
        &mut self.bars[at]
    }

    fn widen(&mut self) {
        let width = spans().find(|&span| span > self.width).unwrap_or(2 * self.width);
        let wider = Self { start: self.start / width * width, width, bars: Vec::new() };
        let old = std::mem::replace(self, wider);
        for (counts, at) in old.bars.into_iter().zip(0..) {
            let bar = self.bar(old.start + at * old.width);
            *bar = [bar[0] + counts[0], bar[1] + counts[1]];
        }
    }

    pub(super) fn totals(&self) -> [u64; 2] {
        [0, 1].map(|series| self.bars.iter().map(|bar| bar[series]).sum())
    }

    pub(super) fn svg(&self) -> Result<String, fmt::Error> {
        let [left, top, width, height] = PLOT;
        let (bottom, mut svg) = (top + height, String::new());
        let title = format!("Requests per {}", text::span(Duration::from_secs(self.width)));
        writeln!(
            svg,
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 400" width="960" height="400" font-family="sans-serif" font-size="13" fill="#333">"##
        )?;
        writeln!(svg, r##"<title>{title}</title><rect width="960" height="400" fill="#fff"/>"##)?;
        writeln!(
            svg,
            r#"<text x="{left}" y="32" font-size="17" font-weight="bold">{title}</text>"#
        )?;
        for (((name, colour), total), x) in SERIES.iter().zip(self.totals()).zip([560, 750]) {
            writeln!(svg, r#"<rect x="{x}" y="21" width="12" height="12" fill="{colour}"/>"#)?;
            writeln!(svg, r#"<text x="{}" y="32">{} {name}</text>"#, x + 18, Count(total))?;
        }

        let tallest = self.bars.iter().map(|bar| bar[0] + bar[1]).max().unwrap_or(1);
        let mut steps = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
        let step = steps.find(|step| tallest.div_ceil(*step) <= 6).unwrap_or(tallest);
        let scale = height / tallest.next_multiple_of(step) as f64;
        for count in (0..=tallest.div_ceil(step)).map(|line| line * step) {
            let y = bottom - count as f64 * scale;
            writeln!(svg, r##"<path d="M{left} {y:.1}h{width}" stroke="#ddd"/>"##)?;
            writeln!(
                svg,
                r#"<text x="{}" y="{:.1}" text-anchor="end">{}</text>"#,
                left - 8.0,
                y + 4.0,
                Count(count)
            )?;
        }

        let pitch = width / self.bars.len().max(10) as f64;
        for (at, bar) in self.bars.iter().enumerate() {
            let (x, mut y) = (left + at as f64 * pitch, bottom);
            for (&count, (_, colour)) in bar.iter().zip(SERIES).filter(|it| *it.0 > 0) {
                // A few refusals among thousands must still show.
                let tall = (count as f64 * scale).max(1.5);
                y -= tall;
                writeln!(
                    svg,
                    r#"<rect x="{x:.1}" y="{y:.1}" width="{:.1}" height="{tall:.1}" fill="{colour}"/>"#,
                    pitch * 0.85
                )?;
            }
        }
        self.time_axis(pitch, &mut svg)?;
        Ok(svg + "</svg>\n")
    }

    fn time_axis(&self, pitch: f64, svg: &mut String) -> fmt::Result {
        let (length, bottom) = (self.width * self.bars.len() as u64, PLOT[1] + PLOT[3]);
        let step = spans().find(|span| length / span < 9).unwrap_or(length);
        let mut shown = String::new();
        for second in
            (self.start.next_multiple_of(step)..self.start + length).step_by(step as usize)
        {
            let x = PLOT[0] + (second - self.start) as f64 / self.width as f64 * pitch;
            let [time, day] = [if step < 60 { "%T UTC" } else { "%R UTC" }, "%F"]
                .map(|form| text::utc(second * SECOND, form));
            writeln!(svg, r##"<path d="M{x:.1} {bottom}v5" stroke="#333"/>"##)?;
            let labels = [(step < DAY).then_some(&time), (day != shown).then_some(&day)];
            for (label, y) in labels.into_iter().flatten().zip([bottom + 20.0, bottom + 38.0]) {
                writeln!(svg, r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#)?;
            }
            shown = day;
        }
        Ok(())
    }
}
