//! The README's chart: for each figure, davit's bar inside that of its best peer.

use crate::report::Report;

const LABELS: f64 = 330.0;
const BAR: f64 = 330.0;
const PITCH: usize = 26;

pub fn draw(report: &Report) -> String {
    let rows: Vec<_> = report.rows.iter().filter_map(|row| Some((row, row.medians()?))).collect();
    let height = 50 + PITCH * rows.len();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="830" height="{height}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="{LABELS}" y="22"><tspan fill="#0b6bcb" font-weight="bold">davit</tspan> beside <tspan fill="#777" font-weight="bold">its best peer</tspan>. Shorter is better.</text>
"##
    );
    for (index, (row, (ours, best))) in rows.into_iter().enumerate() {
        let (top, scale) = (38 + PITCH * index, BAR / ours.max(best));
        svg += &format!(
            r##"<g transform="translate({LABELS} {top})"><text x="-10" y="14" text-anchor="end">{}</text><rect width="{:.1}" height="18" fill="#d5d9de"/><rect width="{:.1}" y="3" height="12" fill="#0b6bcb"/><text x="{}" y="14"><tspan fill="#0b6bcb" font-weight="bold">{}</tspan><tspan fill="#777"> / {}</tspan></text></g>
"##,
            row.figure.replace('`', ""),
            best * scale,
            ours * scale,
            BAR + 10.0,
            row.show(ours),
            row.show(best),
        );
    }
    svg + "</svg>\n"
}
