#!/usr/bin/env bash
# Install bubblewrap and Node.js, which the sandbox tests need, where that takes no password.
# This never fails: tests that lack a program are skipped, and pytest then says what to install.

missing=()
command -v bwrap >/dev/null || missing+=(bubblewrap)
command -v node >/dev/null || missing+=(nodejs)
((${#missing[@]})) && command -v apt-get >/dev/null || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
if ((EUID != 0)); then
    sudo --non-interactive true 2>/dev/null || exit 0
    apt=(sudo --non-interactive "${apt[@]}")
fi

echo "Installing ${missing[*]} with apt-get, for the tests."
# One unreachable source fails the update, though the others may have the packages.
"${apt[@]}" update
"${apt[@]}" install -y "${missing[@]}" >/dev/null || echo "Could not install ${missing[*]}. Going on without."
