package main

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The test runs its own binary as the program.
func TestMain(m *testing.M) {
	if os.Getenv("JOBQUEUE_MAIN") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// runAndKill returns the first lines that the program prints.
func runAndKill(t *testing.T, input string, lines int, args ...string) (printed []string) {
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	cmd.Env, cmd.Stdin, cmd.Stderr = append(os.Environ(), "JOBQUEUE_MAIN=1"), strings.NewReader(input), os.Stderr
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	for s := bufio.NewScanner(out); len(printed) < lines && s.Scan(); {
		printed = append(printed, s.Text())
	}
	require.NoError(t, cmd.Process.Kill())
	require.Error(t, cmd.Wait())
	return printed
}

func TestJobsSurviveAKill(t *testing.T) {
	dir := t.TempDir()
	assert.ElementsMatch(t,
		[]string{"accepted a", "accepted b", "started a (attempt 1)"},
		runAndKill(t, "a\nb\n", 3, "-dir", dir, "-workers=1", "-effort=1h"))
	assert.Equal(t,
		[]string{"started a (attempt 2)", "done a", "started b (attempt 1)", "done b"},
		runAndKill(t, "", 4, "-dir", dir, "-workers=1", "-effort=0"))
}
