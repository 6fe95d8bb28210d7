//! The first page of help, with the commands grouped by what people want to do.

use clap::CommandFactory;
use clap::builder::styling::Style;

use super::Cli;

const GROUPS: [(&str, &str); 9] = [
    ("Start", "adopt init mount unmount status"),
    (
        "See what happened",
        "log diff blame bisect grep find where web watch",
    ),
    ("Go back", "undo restore snapshot trash alarm"),
    ("Try something apart", "run review merge branch"),
    (
        "Back up, and keep it safe",
        "import export ls cat check store key",
    ),
    ("Look after space", "du retain history quota forget gc"),
    (
        "Share with others",
        "serve invite join identity user group acl share audit cluster",
    ),
    ("Work with no network", "pin sync"),
    (
        "Fit it into a system",
        "service trace top shell-init completions manual",
    ),
];

pub fn command() -> clap::Command {
    let command = Cli::command();
    let heading = Style::new().bold().underline();
    let bold = Style::new().bold();
    let mut page = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (title, names) in GROUPS {
        page += &format!("\n{heading}{title}:{heading:#}\n");
        for name in names.split(' ') {
            let about = command
                .find_subcommand(name)
                .and_then(clap::Command::get_about);
            page += &format!(
                "  {bold}{name:<12}{bold:#} {}\n",
                about.expect("each has one")
            );
        }
    }
    page += &format!("\n{heading}General options:{heading:#}\n{{options}}{{after-help}}");
    command.help_template(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_one_group() {
        let mut grouped: Vec<&str> = GROUPS
            .iter()
            .flat_map(|(_, names)| names.split(' '))
            .collect();
        let command = Cli::command();
        let shown = command
            .get_subcommands()
            .filter(|command| !command.is_hide_set());
        let mut all: Vec<&str> = shown.map(clap::Command::get_name).collect();
        grouped.sort();
        all.sort();
        assert_eq!(grouped, all);
    }
}
