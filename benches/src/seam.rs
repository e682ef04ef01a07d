//! Prints docs/seam.svg: what each algorithm lets through when a client with a limit of 100 a
//! minute starts at 0:59 and keeps pushing.

use std::time::Duration;

use tower_weir::{
    backend::{Answer, Op},
    *,
};

const TICK: Duration = Duration::from_millis(1);
/// In milliseconds.
const START: u64 = 59_000;
const SHOWN: std::ops::Range<u64> = 50_000..130_000;

/// When each admitted request reaches the service.
fn arrivals(memory: Memory) -> Vec<u64> {
    let clock = ManualClock::new();
    let (memory, mut times) = (memory.clock(&clock), Vec::new());
    let op = Op::Acquire { cost: 1, max_delay: Duration::MAX, ban: Duration::ZERO };
    clock.advance(START as u32 * TICK);
    for now in START..SHOWN.end {
        while let Answer::Now(decision) = memory.apply(b"", memory.limits(), op)
            && decision.is_admitted()
        {
            times.push(now + decision.delay().as_millis() as u64);
        }
        clock.advance(TICK);
    }
    times
}

pub fn run() {
    let quota = Quota::per_minute(100);
    let panels = [
        ("sliding window (default)", Memory::new(SlidingWindow::default(), quota)),
        ("sliding log", Memory::new(SlidingLog, quota)),
        ("leaky bucket", Memory::new(LeakyBucket::default(), quota)),
        ("fixed window", Memory::new(FixedWindow, quota)),
        ("token bucket", Memory::new(TokenBucket, quota)),
        ("sliding counter", Memory::new(SlidingCounter, quota)),
    ];
    println!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 460" font-family="sans-serif" font-size="13" fill="#333">"##
    );
    println!(r##"<rect width="900" height="460" fill="#fff"/>"##);
    println!(
        r#"<text x="20" y="28" font-size="16">Requests let through in the last 60 s, at “100 per minute”, for a client that starts pushing at 0:59</text>"#
    );
    for (at, (name, memory)) in panels.into_iter().enumerate() {
        let times = arrivals(memory);
        let within =
            |end: u64| times.iter().filter(|&&time| time <= end && time + 60_000 > end).count();
        let most = times.iter().map(|&time| within(time)).max().unwrap();
        let colour = if most > 100 { "#e4572e" } else { "#4878a8" };
        let (x, y) = (
            |time: u64| (time - SHOWN.start) * 3 / 1_000,
            |count: usize| 160.0 - count as f64 * 0.65,
        );
        let points: String =
            SHOWN.step_by(334).map(|time| format!("H{}V{:.0}", x(time), y(within(time)))).collect();
        println!(r#"<g transform="translate({} {})">"#, 50 + at % 3 * 290, 55 + at / 3 * 200);
        println!(
            r#"<text y="14" font-weight="bold">{name}: <tspan fill="{colour}">{most}</tspan></text>"#
        );
        println!(r#"<path d="M0 160{points}H240V160Z" fill="{colour}" fill-opacity=".75"/>"#);
        for count in [0, 100, 200] {
            let stroke =
                if count == 100 { r##""#333" stroke-dasharray="4 3""## } else { r##""#ccc""## };
            println!(
                r#"<path d="M0 {0}h240" stroke={stroke}/><text x="-6" y="{0}" dy="4" text-anchor="end">{count}</text>"#,
                y(count)
            );
        }
        for (time, label) in [(60_000, "1:00"), (90_000, "1:30"), (120_000, "2:00")] {
            println!(
                r##"<path d="M{0} 160v5" stroke="#333"/><text x="{0}" y="179" text-anchor="middle">{label}</text>"##,
                x(time)
            );
        }
        println!("</g>");
    }
    println!("</svg>");
}
