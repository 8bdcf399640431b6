package main

import (
	"os"
	"strings"
)

// The guest writes the tests' output to its second serial port and the verdict
// to its third, so that neither mixes with the kernel log on the first.
const (
	scriptStart = `/bin/busybox --install -s /bin
rm /bin/tar # tests that ask for tar mean GNU's
export PATH=/usr/bin:/bin HOME=/root TMPDIR=/tmp UNIONKIT_GUEST=1
export GORACE=atexit_sleep_ms=0 # or each process that a test starts takes a second to exit
mkdir -p /proc /sys /dev /mnt /tmp /root /run /var/tmp
chmod 755 /; chmod 1777 /tmp /var/tmp
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir /dev/shm; mount -t tmpfs shm /dev/shm
chmod 666 /dev/fuse
ln -s /proc/self/fd /dev/fd
exec </dev/null >/dev/ttyS1 2>&1
stty raw -echo <&1
echo "Linux $(uname -r)"
verdict=pass
check() {
	name=$1 start=$(date +%s); cd "$2"; shift 2
	if ./package.test "$@"; then result=ok; else result=FAIL verdict=fail; fi
	printf '%s\t%s\t%ss\n' $result "$name" $(($(date +%s) - start))
}
`
	// The kernel takes a policy only in a single write.
	scriptSELinux = `mount -t selinuxfs selinuxfs /sys/fs/selinux &&
	dd if=` + policyPath + ` of=/sys/fs/selinux/load bs=16M 2>/dev/null &&
	echo 1 >/sys/fs/selinux/enforce || { echo "cannot enforce the SELinux policy; see -dmesg"; verdict=fail; }
`
	scriptEnd = `stty raw <&1 # waits for the output to drain
echo $verdict >/dev/ttyS2
reboot -nf
`
	policyPath = "/selinux-policy"
)

// testScript returns the shell script that is the guest's first process.
func testScript(packages []testPackage, c config) string {
	script := scriptStart
	if c.selinuxPolicy != "" {
		script += scriptSELinux
	}
	maySkip, strict := os.LookupEnv("UNIONKIT_MAY_SKIP")
	if strict {
		script += "export " + quote("UNIONKIT_MAY_SKIP="+maySkip) + "\n"
	}
	for _, p := range packages {
		script += "check " + quote(p.name, p.dir) + " " + quote(c.testFlags...) + "\n"
	}
	return script + scriptEnd
}

// quote quotes words for the guest's shell.
func quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}
