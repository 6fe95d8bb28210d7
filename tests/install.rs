//! The package, fstab and systemd.

use std::os::unix::net::UnixDatagram;

use crate::support::{PROGRAM, Scratch};

#[test]
fn the_package_has_a_manual_completions_a_mount_helper_and_a_hardened_unit() {
    let repository = env!("CARGO_MANIFEST_DIR");
    Scratch::new().sh(&format!(r#"
        dpkg-deb -x "$({repository}/scripts/package {PROGRAM} .)" root; share=root/usr/share
        zgrep -q 'need' $share/man/man1/annal-store-add.1.gz
        complete() {{ bash -c "source $share/bash-completion/completions/annal; COMP_WORDS=(annal mount --rea) COMP_CWORD=2; _annal annal --rea mount; echo \$COMPREPLY"; }}
        same "$(complete)" --read-only; zsh -n $share/zsh/vendor-completions/_annal
        fish -c "source $share/fish/vendor_completions.d/annal.fish; complete -C 'annal snap'" | grep -q snapshot
        systemd-analyze security --offline=true --threshold=20 root/lib/systemd/system/annal.service >&2

        ln -s "$PWD/root/usr/bin/annal" mount.annal; mkdir mnt; annal init store; echo "$ANNAL_PASSPHRASE" >'pass,word'; unset ANNAL_PASSPHRASE
        options="rw,nosuid,nofail,x-systemd.automount,passphrase-file=\"$PWD/pass,word\",allow_other"
        ./mount.annal store mnt -f -o "$options"; exits 32 mountpoint -q mnt
        ./mount.annal store mnt -o "$options"; echo one >mnt/f; same "$(nobody cat mnt/f)" one; ./mount.annal store mnt -n -o "$options"
        annal unmount mnt; ./mount.annal store mnt -o "$options,ro"; fails read-only touch mnt/g; annal unmount mnt
        fails "'--colour'" ./mount.annal store mnt -o colour"#));
}

#[test]
fn a_service_mounts_as_its_unit_says_and_tells_systemd() {
    let scratch = Scratch::new();
    scratch.variables.borrow_mut().push((
        "XDG_CONFIG_HOME",
        scratch.path("home").display().to_string(),
    ));
    scratch.sh("annal init store; echo \"$ANNAL_PASSPHRASE\" >pass; echo guess >wrong");
    scratch.refused("annal service install store mnt", "nobody can be asked");
    scratch.refused(
        "annal service install store mnt --passphrase-file wrong",
        "opens none",
    );
    scratch.refused(
        "annal service install store mnt --passphrase-file pass --take-over",
        "each login",
    );
    let install = "annal service install store 'my %n $HOME' --passphrase-file pass --memory 200MB";
    let unit = scratch.json(install)[0]["path"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(
        scratch.sh(&format!(
            "systemd-analyze verify {unit} 2>&1; cmp {unit} \
             home/systemd/user/default.target.wants/*"
        )),
        ""
    );

    let text = std::fs::read_to_string(&unit).unwrap();
    let start = text
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart="))
        .unwrap();
    let words = shlex::split(&start.replace("%%", "%").replace("$$", "$")).unwrap();
    let systemd = UnixDatagram::bind(scratch.path("notify")).unwrap();
    systemd
        .set_read_timeout(Some(std::time::Duration::from_secs(90)))
        .unwrap();
    let mut command = scratch.command(&words[0]);
    command
        .args(&words[1..])
        .current_dir("/")
        .env_remove("ANNAL_PASSPHRASE")
        .env("NOTIFY_SOCKET", scratch.path("notify"));
    let mut daemon = command.spawn().unwrap();
    let mut said = [0; 7];
    systemd.recv(&mut said).unwrap();
    scratch.sh(&format!(
        "mountpoint my*; echo kept >'my %n $HOME/f'; kill {}",
        daemon.id()
    ));
    assert!(daemon.wait().unwrap().success() && said == *b"READY=1");
    assert_eq!(
        scratch.sh(
            "annal service remove my* >&2; find home ! -type d; annal --volume store export / | \
             tar -xO"
        ),
        "kept"
    );
    scratch.refused("annal service remove my*", "no unit");
}
