//! Times contenders side by side: in turns, each round from fresh state, taking the median.

use std::{
    net::{IpAddr, Ipv4Addr},
    ops::Range,
    sync::Barrier,
    thread,
    time::Instant,
};

const ROUNDS: usize = 9;

/// Does these operations, asserting the outcome of each.
pub type Work<'a> = Box<dyn Fn(Range<usize>) + Sync + 'a>;
/// Makes fresh state. It is not timed.
pub type Contender<'r, 'a> = &'r dyn Fn() -> Work<'a>;

pub fn each<'a>(operation: impl Fn(usize) + Sync + 'a) -> Work<'a> {
    Box::new(move |range| range.for_each(&operation))
}

pub fn wanted(row: &str) -> bool {
    std::env::args().nth(2).is_none_or(|filter| row.contains(&filter))
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Nanoseconds that one operation takes a thread, for each contender.
pub fn race<const N: usize>(
    threads: usize,
    operations: usize,
    contenders: [Contender<'_, '_>; N],
) -> [f64; N] {
    let (share, mut times) = (operations / threads, [const { Vec::new() }; N]);
    for round in 0..ROUNDS {
        for at in (0..N).map(|turn| (turn + round) % N) {
            let (work, barrier) = (contenders[at](), Barrier::new(threads));
            let time = |thread: usize| {
                barrier.wait();
                let start = Instant::now();
                work(thread * share..(thread + 1) * share);
                start.elapsed()
            };
            let longest = thread::scope(|scope| {
                let others: Vec<_> = (1..threads).map(|it| scope.spawn(move || time(it))).collect();
                let own = time(0);
                others.into_iter().map(|it| it.join().unwrap()).fold(own, Ord::max)
            });
            times[at].push(longest.as_nanos() as f64 / share as f64);
        }
    }
    times.map(median)
}

pub fn table(columns: &[&str]) {
    println!("\n| {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len() - 1));
}

pub fn row(name: &str, figures: impl IntoIterator<Item = f64>) {
    let cells: String = figures.into_iter().map(|it| format!(" {it:.0} |")).collect();
    println!("| {name} |{cells}");
}

/// `count` numbers below `distinct`, in a seeded random order.
pub fn picks(distinct: usize, count: usize) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(distinct as u64);
    (0..count).map(move |_| random.usize(..distinct))
}

/// Distinct for each number below 2^24, and scattered over a public range.
pub fn ip(number: usize) -> IpAddr {
    Ipv4Addr::from_bits(11 << 24 | (number as u32).wrapping_mul(2_654_435_761) & 0xff_ffff).into()
}

/// 40 bytes.
pub fn token(number: usize) -> String {
    format!(
        "sk_live_{:032x}",
        (number as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)
    )
}
